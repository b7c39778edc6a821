const AUDIO = 1, TEXT = 2, ERROR = 5, HANDSHAKE = 0;
const JITTER_SECONDS = 0.15;
const [form, button, key, level, state, problem, words] =
  ["form", "button", "input", "meter", "#state", "#problem", "#words"].map(name => document.querySelector(name));
const MICROPHONE_PROBLEMS = {
  NotAllowedError: "The microphone is blocked. Allow it for this page, and start again.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone is in use by another program.",
};
const describe = async () => (await fetch("api/build_info")).json();
let server, stop = null;

async function start() {
  problem.textContent = words.textContent = "";
  if (!navigator.mediaDevices) throw new Error("Browsers give the microphone only to localhost and to HTTPS pages.");
  state.textContent = "Waiting for the microphone…";
  const microphone = await navigator.mediaDevices.getUserMedia({audio: {channelCount: 1, echoCancellation: true}});
  const audio = new AudioContext({sampleRate: server.sample_rate});
  let socket, watch, playedUntil = 0, isLive = false;
  stop = () => {
    stop = null;
    if (socket) socket.onclose = socket.onmessage = null;
    socket?.close();
    microphone.getTracks().forEach(track => track.stop());
    audio.close();
    clearInterval(watch);
    [button.textContent, state.textContent, level.value] = ["Start", "Stopped", 0];
  };
  await audio.audioWorklet.addModule("microphone.js");
  const capture = new AudioWorkletNode(audio, "microphone", {numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit"});
  audio.createMediaStreamSource(microphone).connect(capture);
  capture.port.onmessage = ({data}) => {
    if (!isLive || socket.readyState !== WebSocket.OPEN) return;
    level.value = Math.max(...data);
    socket.send(new Blob([Uint8Array.of(AUDIO), data]));
  };

  function play(samples) {
    const buffer = audio.createBuffer(1, samples.length, server.sample_rate);
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(audio, {buffer});
    source.connect(audio.destination);
    if (playedUntil < audio.currentTime) playedUntil = audio.currentTime + JITTER_SECONDS;
    source.start(playedUntil);
    playedUntil += buffer.duration;
    state.textContent = "Listening and speaking";
  }

  [button.textContent, state.textContent] = ["Stop", "Connecting…"];
  const address = new URL("api/chat", location.href.replace(/^http/, "ws"));
  address.search = new URLSearchParams({format: "pcm", auth_id: key.value});
  socket = new WebSocket(address);
  socket.binaryType = "arraybuffer";
  socket.onmessage = ({data}) => {
    const kind = new Uint8Array(data)[0], payload = data.slice(1);
    if (kind === HANDSHAKE) [isLive, state.textContent] = [true, "Listening"];
    if (kind === AUDIO) play(new Float32Array(payload));
    if (kind === TEXT) words.append(new TextDecoder().decode(payload));
    if (kind === ERROR) fail(`The server says: ${new TextDecoder().decode(payload)}.`);
  };
  socket.onclose = () => fail(isLive ? "The connection to the server was lost."
    : server.needs_key ? "The server did not accept the connection. Check the key." : "The server can't be reached.");
  watch = setInterval(async () => {
    const {load} = await describe().catch(() => ({load: 0}));
    if (stop) problem.textContent = load > 1 ? `The server needs ${load.toFixed(1)} times real time, so it is falling behind.` : "";
  }, 3000);
}

function fail(text) {
  stop?.();
  [state.textContent, problem.textContent] = ["Stopped", text];
}

form.onsubmit = async event => {
  event.preventDefault();
  if (stop) return stop();
  button.disabled = true;
  await start().catch(error => fail(MICROPHONE_PROBLEMS[error.name] ?? error.message));
  button.disabled = false;
};

try {
  server = await describe();
  key.parentElement.hidden = !server.needs_key;
  state.textContent = server.model === "stt" ? "Ready to transcribe" : "Ready to talk";
  button.disabled = false;
} catch {
  fail("The server can't be reached.");
}
