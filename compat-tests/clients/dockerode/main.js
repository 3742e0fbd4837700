// Pulls the image that is named, runs it, attaches and execs, and prints what came of each step.

const { PassThrough } = require("node:stream");
const { text } = require("node:stream/consumers");
const { finished } = require("node:stream/promises");
const { promisify } = require("node:util");
const Docker = require("dockerode");

const docker = new Docker();
const shell = (script) => ["sh", "-c", script];

async function pull(image) {
  const follow = promisify(docker.modem.followProgress).bind(docker.modem);
  const progress = await follow(await docker.pull(image));
  console.log("pull:", progress.at(-1).status);
}

// Stdout and stderr, each in quotes.
async function collect(stream) {
  const outputs = [new PassThrough(), new PassThrough()];
  docker.modem.demuxStream(stream, ...outputs);
  await finished(stream);
  const said = await Promise.all(outputs.map((output) => text(output.end())));
  return said.map((one) => JSON.stringify(one)).join(" ");
}

async function exec(container) {
  const created = await container.exec({
    Cmd: shell("rev; echo warned >&2; exit 5"),
    AttachStdin: true,
    AttachStdout: true,
    AttachStderr: true,
  });
  const stream = await created.start({ hijack: true, stdin: true });
  const said = await collect(stream.end("typed\n"));
  console.log("exec:", said, (await created.inspect()).ExitCode);
}

async function attach(image) {
  const container = await docker.createContainer({
    Image: image,
    Cmd: shell("echo started; tr a-z A-Z; echo ended >&2; exit 3"),
    OpenStdin: true,
    StdinOnce: true,
  });
  const options = { hijack: true, stream: true, stdin: true, stdout: true, stderr: true };
  const stream = await container.attach(options);
  const said = collect(stream);
  await container.start();
  await exec(container);
  stream.end("typed\n");
  console.log("attach:", await said);
  console.log("wait:", (await container.wait()).StatusCode);
  await container.remove();
}

// The one-call form, which uses a terminal and attaches without an upgrade.
async function run(image) {
  const output = new PassThrough();
  const said = text(output);
  const [result, container] = await docker.run(image, shell("echo ran; exit 7"), output);
  console.log("run:", JSON.stringify(await said), result.StatusCode);
  await container.remove();
}

async function main(image) {
  await pull(image);
  await attach(image);
  await run(image);
}

main(process.argv[2]);
