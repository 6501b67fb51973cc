// Speech that grows as it arrives: played, drawn, and saved as a file.

const RATE = 24000;
const FULL_SCALE = 32768;
const SAMPLES_PER_PEAK = 120;
const LEAD_SECONDS = 0.03; // sound that is scheduled for this very moment loses its start

export class Speech {
  pieces = [];
  peaks = [];
  samples = 0;
  seed = null;
  firstAudioMs = null;
  madeInMs = null; // stays null unless all of it arrived
  isOverLimit = false; // the model's, on the length of a segment

  add(piece) {
    this.pieces.push(piece);
    for (const sample of piece) {
      const index = Math.floor(this.samples++ / SAMPLES_PER_PEAK);
      this.peaks[index] = Math.max(this.peaks[index] ?? 0, Math.abs(sample) / FULL_SCALE);
    }
  }

  get seconds() {
    return this.samples / RATE;
  }

  wav() {
    const header = new DataView(new ArrayBuffer(44));
    const tags = { 0: "RIFF", 8: "WAVEfmt ", 36: "data" };
    for (const [at, tag] of Object.entries(tags)) {
      [...tag].forEach((letter, index) => header.setUint8(Number(at) + index, letter.charCodeAt(0)));
    }
    const bytes = 2 * this.samples;
    header.setUint32(4, 36 + bytes, true);
    header.setUint32(16, 16, true); // the size of the format block
    header.setUint16(20, 1, true); // PCM
    header.setUint16(22, 1, true); // channels
    header.setUint32(24, RATE, true);
    header.setUint32(28, 2 * RATE, true); // bytes a second
    header.setUint16(32, 2, true); // bytes a sample
    header.setUint16(34, 16, true); // bits a sample
    header.setUint32(40, bytes, true);
    return new Blob([header, ...this.pieces], { type: "audio/wav" });
  }

  draw(canvas, playedSeconds) {
    const scale = window.devicePixelRatio;
    const width = (canvas.width = canvas.clientWidth * scale);
    const height = (canvas.height = canvas.clientHeight * scale);
    const pen = canvas.getContext("2d");
    pen.fillStyle = getComputedStyle(canvas).color;
    const bars = Math.floor(width / (3 * scale));
    const loudest = this.peaks.reduce((a, b) => Math.max(a, b), 0.05);
    for (let bar = 0; bar < bars && this.samples; bar++) {
      const from = Math.floor((bar * this.peaks.length) / bars);
      const to = Math.ceil(((bar + 1) * this.peaks.length) / bars);
      const size = Math.max((Math.max(...this.peaks.slice(from, to)) / loudest) * height * 0.9, scale);
      pen.globalAlpha = (bar / bars) * this.seconds <= playedSeconds ? 1 : 0.35;
      pen.fillRect(bar * 3 * scale, (height - size) / 2, 2 * scale, size);
    }
  }
}

// Made during a click, since browsers allow no sound before one.
export class Player {
  #context = new AudioContext({ sampleRate: RATE });
  #dryAt = 0;
  #queuedSeconds = 0;

  play(piece) {
    const buffer = this.#context.createBuffer(1, piece.length, RATE);
    buffer.copyToChannel(Float32Array.from(piece, (sample) => sample / FULL_SCALE), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    const now = this.#context.currentTime;
    const start = this.#dryAt > now ? this.#dryAt : Math.ceil((now + LEAD_SECONDS) * RATE) / RATE;
    source.start(start);
    this.#dryAt = start + buffer.duration;
    this.#queuedSeconds += buffer.duration;
  }

  get secondsLeft() {
    return Math.max(this.#dryAt - this.#context.currentTime, 0);
  }

  get playedSeconds() {
    return this.#queuedSeconds - this.secondsLeft;
  }

  close() {
    this.#context.close();
  }
}
