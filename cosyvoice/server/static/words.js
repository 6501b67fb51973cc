// All that the page says, in English and in Chinese. {0} and {1} are filled in.

const WORDS = {
  intro: ["Type something, choose a voice, and hear it as it is made.", "输入文字，选择音色，边合成边播放。"],
  key: ["API key", "API 密钥"],
  useKey: ["Use key", "使用密钥"],
  text: ["Text", "文本"],
  voice: ["Voice", "音色"],
  delete: ["Delete voice", "删除音色"],
  instruction: ["Instruction (optional)", "指令（可选）"],
  instructionHint: ["Speak cheerfully", "用开心的语气说"],
  speed: ["Speed", "语速"],
  seed: ["Seed", "随机种子"],
  seedHint: ["Random", "随机"],
  speak: ["Speak", "合成"],
  stop: ["Stop", "停止"],
  result: ["Result", "结果"],
  waveform: ["Waveform of the speech", "语音波形"],
  firstAudio: ["First audio", "首包延迟"],
  length: ["Length", "时长"],
  madeIn: ["Made in", "合成用时"],
  replay: ["Play again", "重新播放"],
  download: ["Download", "下载"],
  previous: ["Back to the last whole speech", "返回上一段完整语音"],
  clone: ["Clone a voice", "复刻音色"],
  cloneAdvice: [
    "Use 3 to 10 seconds of clear speech, from someone who agrees to it.",
    "请使用 3 到 10 秒清晰的人声，并征得本人同意。",
  ],
  choose: ["Choose a file", "选择文件"],
  record: ["Record", "录音"],
  stopRecording: ["Stop recording", "停止录音"],
  timer: ["{0} s of {1}", "{0} 秒 / {1} 秒"],
  discard: ["Discard", "丢弃"],
  transcript: ["Its exact words (optional)", "录音的原话（可选）"],
  restore: ["Use the earlier words", "沿用之前的文字"],
  name: ["Name, to keep it on the server", "名称（用于保存到服务器）"],
  save: ["Save voice", "保存音色"],
  saving: ["Saving…", "正在保存…"],
  ownRecording: ["Your recording", "你的录音"],
  builtIn: ["{0} (built in)", "{0}（内置）"],

  making: ["Making speech…", "正在合成…"],
  checking: ["Checking the recording…", "正在检查录音…"],
  ready: ["Using “{0}”. Press Speak to hear the text in this voice.", "已选用“{0}”。点击“合成”即可试听。"],
  unchecked: [
    "“{0}” is not in use yet. It will be checked once the server can be asked.",
    "“{0}”尚未启用，服务器可用后会自动检查。",
  ],
  earlierWords: ["The earlier recording said: {0}", "之前那段录音的原话：{0}"],
  saved: ["Saved the voice “{0}”.", "已保存音色“{0}”。"],
  deleted: ["Deleted the voice “{0}”.", "已删除音色“{0}”。"],
  incomplete: ["This is only the start of the text.", "这段语音不完整，只有文本的开头部分。"],
  overLimit: [
    "The model ran into its length limit, so words may be missing or garbled. Try another seed.",
    "模型达到了长度上限，可能漏读或读错。请换一个随机种子重试。",
  ],
  back: ["The server answers again. Try once more.", "服务器已恢复，请重试。"],
  unknownWords: [
    "The demo model knows few words, and will garble these: {0}",
    "演示模型只会少量英文单词，以下内容会读错：{0}",
  ],
  askDelete: ["Delete “{0}” for everyone who uses this server?", "要删除“{0}”吗？此服务器的所有用户都将无法再使用它。"],
  askShared: [
    "Apps use “{0}” unless they are told otherwise, so they would all speak in this voice. Save it?",
    "许多客户端默认使用“{0}”，保存后它们都会改用这个声音。确定保存吗？",
  ],

  keyNeeded: ["This server needs its API key. Ask whoever runs it.", "此服务器需要 API 密钥，请向管理员索取。"],
  keyWrong: ["The server refused this key. Check it and enter it again.", "密钥不正确，请核对后重新输入。"],
  keyCharacter: [
    "No key holds the character [{0}]. Paste it again without quotes or spaces.",
    "密钥中不会有字符 [{0}]。请去掉引号和空格后重新粘贴。",
  ],
  keyFirst: ["Enter the API key at the top, then try again.", "请先在页面顶部输入 API 密钥，然后重试。"],
  localOnly: [
    "This server has no API key, so it serves only its own machine. Ask whoever runs it.",
    "此服务器未设置 API 密钥，只为本机提供服务。请联系管理员。",
  ],
  originRefused: [
    "The server does not accept pages at this address. Whoever runs it can add it with --allow-origin.",
    "服务器不接受来自此地址的页面。管理员可以用 --allow-origin 添加该地址。",
  ],
  gone: [
    "The server cannot be reached. Check that it is running and that you are online.",
    "无法连接服务器。请确认服务器正在运行且网络正常。",
  ],
  frozen: ["The server has stopped answering. Try again, or restart it.", "服务器没有响应。请重试，或重启服务器。"],
  cut: [
    "The speech was cut off: the server failed, or the connection broke. Try again.",
    "语音中断：服务器出错或连接断开。请重试。",
  ],
  busy: ["The server is busy. Try again in a moment.", "服务器繁忙，请稍后重试。"],
  failed: ["The server failed. Try again; if it goes on, its log has the reason.", "服务器出错。请重试；若仍失败，请查看其日志。"],
  refused: ["The server refused this. {0}", "服务器拒绝了请求。它给出的英文说明：{0}"],
  broken: ["The page failed: {0}", "页面出错：{0}"],
  nothingToSay: ["The text holds nothing to say.", "文本中没有可朗读的内容。"],
  tooLong: ["This is too long. Shorten it to {0} characters.", "内容过长，请缩短到 {0} 个字符以内。"],
  voiceGone: ["“{0}” is no longer on the server. Choose another voice.", "服务器上已没有“{0}”，请选择其他音色。"],
  nameTaken: ["There is a voice named “{0}” already. Choose another name.", "已有名为“{0}”的音色，请换一个名称。"],
  badName: [
    'That name cannot be used. Choose a short one with none of / \\ : * ? " < > | and no dot at either end.',
    '不能使用这个名称。请换一个简短的名称，不含 / \\ : * ? " < > |，首尾不能是句点。',
  ],
  badVoice: [
    "This model cannot use that voice. Choose another, or clone it again.",
    "当前模型无法使用该音色。请选择其他音色，或重新复刻。",
  ],
  badTranscript: [
    "These words cannot be the recording's. Give exactly what it says, or nothing.",
    "这些文字与录音不符。请填写录音的原话，或者留空。",
  ],
  badRecording: [
    "That is not a recording that can be read. Choose an audio file, such as a WAV, MP3 or M4A.",
    "无法识别这段录音。请选择 WAV、MP3 或 M4A 等音频文件。",
  ],
  silentRecording: ["That recording is silent. Check the microphone, and record again.", "这段录音没有声音。请检查麦克风后重新录音。"],
  shortRecording: ["That recording is too short. Use 3 to 10 seconds of speech.", "这段录音太短。请使用 3 到 10 秒的人声。"],
  longRecording: ["That recording is too long. Cut it to 3 to 10 seconds of speech.", "这段录音太长。请剪成 3 到 10 秒的人声。"],
  largeRecording: [
    "That file is too large for the server. Cut it to 3 to 10 seconds of speech.",
    "文件太大。请剪成 3 到 10 秒的人声。",
  ],
  unreadable: ["That file could not be read. Choose it again.", "无法读取该文件，请重新选择。"],
  microphoneRefused: [
    "The microphone is blocked. Allow it in the browser's settings for this site, or choose a file.",
    "麦克风被禁用。请在浏览器的网站设置中允许使用，或改为选择文件。",
  ],
  microphoneMissing: [
    "No microphone could be opened. Connect one or close the app that is using it, or choose a file.",
    "无法打开麦克风。请连接麦克风或关闭占用它的程序，或改为选择文件。",
  ],
  microphoneInsecure: [
    "Browsers record only on localhost or over HTTPS. Choose a file instead.",
    "浏览器只允许在 localhost 或 HTTPS 下录音，请改为选择文件。",
  ],
};

const isChinese = /^zh\b/i.test(navigator.languages.find((code) => /^(en|zh)\b/i.test(code)) ?? "");
export const LANGUAGE = isChinese ? "zh-Hans" : "en";

export function say(key, ...values) {
  return WORDS[key][Number(isChinese)].replace(/\{(\d)\}/g, (_, index) => values[index]);
}

// A failure that is already in a person's words. `place` is the note beside its cause, where that is known.
export class Trouble extends Error {
  constructor(key, { values = [], place = null } = {}) {
    super(say(key, ...values));
    Object.assign(this, { key, place });
  }
}
