// Passes the microphone's samples to the page, 40 ms at a time.
registerProcessor("microphone", class extends AudioWorkletProcessor {
  samples = [];

  process([[channel]]) {
    this.samples.push(...channel ?? []);
    if (this.samples.length >= sampleRate / 25) {
      this.port.postMessage(Float32Array.from(this.samples.splice(0)));
    }
    return true;
  }
});
