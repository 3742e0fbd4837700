// Builds a web server and calls it, from the host and from a second container, with Testcontainers.
// The argument is a folder with its Dockerfile.
const { GenericContainer, Network, Wait } = require("testcontainers");

async function main() {
  const network = await new Network().start();
  const image = await GenericContainer.fromDockerfile(process.argv[2]).build();
  const server = await image
    .withNetwork(network)
    .withNetworkAliases("server")
    .withCopyContentToContainer([{ content: "copied", target: "/www/index.html" }])
    .withExposedPorts(8080)
    .start();
  const answer = await fetch(`http://${server.getHost()}:${server.getMappedPort(8080)}/`);
  console.log(`host: ${await answer.text()}`);

  const client = await new GenericContainer("busybox")
    .withNetwork(network)
    .withCommand(["sh", "-c", "echo ready; sleep 999"])
    .withWaitStrategy(Wait.forLogMessage("ready"))
    .start();
  const { output, exitCode } = await client.exec(["wget", "-qO-", "http://server:8080/"]);
  console.log(`peer: ${output} ${exitCode}`);
  await Promise.all([client.stop(), server.stop()]);
  await network.stop();
}

main();
