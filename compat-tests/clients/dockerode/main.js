// A dockerode client for tests/test_clients.py. It pulls the image named by its argument, runs it,
// attaches and execs, and prints the result of each step.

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

// Reads a stream to its end, and returns its stdout and its stderr, each in quotes.
async function collect(stream) {
  const outputs = [new PassThrough(), new PassThrough()];
  docker.modem.demuxStream(stream, ...outputs);
  await finished(stream);
  const printed = await Promise.all(outputs.map((output) => text(output.end())));
  return printed.map((one) => JSON.stringify(one)).join(" ");
}

async function exec(container) {
  const created = await container.exec({
    Cmd: shell("rev; echo warned >&2; exit 5"),
    AttachStdin: true,
    AttachStdout: true,
    AttachStderr: true,
  });
  const stream = await created.start({ hijack: true, stdin: true });
  const printed = await collect(stream.end("typed\n"));
  console.log("exec:", printed, (await created.inspect()).ExitCode);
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
  const printed = collect(stream);
  await container.start();
  await exec(container);
  stream.end("typed\n");
  console.log("attach:", await printed);
  console.log("wait:", (await container.wait()).StatusCode);
  await container.remove();
}

// docker.run does everything in one call. It uses a terminal and attaches without an upgrade.
async function run(image) {
  const output = new PassThrough();
  const printed = text(output);
  const [result, container] = await docker.run(image, shell("echo ran; exit 7"), output);
  console.log("run:", JSON.stringify(await printed), result.StatusCode);
  await container.remove();
}

async function main(image) {
  await pull(image);
  await attach(image);
  await run(image);
}

main(process.argv[2]);
