// Answers each line of JSON from web.py with one line.
const ort = require(require.resolve("onnxruntime-web", { paths: [process.cwd()] }));

const ARRAYS = {
  bool: Uint8Array, uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array,
  uint64: BigUint64Array, int8: Int8Array, int16: Int16Array, int32: Int32Array,
  int64: BigInt64Array, float16: globalThis.Float16Array ?? Uint16Array, float32: Float32Array,
  float64: Float64Array,
};
const sessions = new Map();
const bytes = (text) => new Uint8Array(Buffer.from(text, "base64"));

const jobs = {
  version: () => ort.env.versions.web,
  async load({ key, model, optimize, forget }) {
    for (const old of forget) {
      await sessions.get(old)?.release();
      sessions.delete(old);
    }
    const options = {
      executionProviders: ["wasm"],
      graphOptimizationLevel: optimize ? "all" : "disabled",
      logSeverityLevel: 4,
    };
    sessions.set(key, await ort.InferenceSession.create(bytes(model), options));
  },
  async run({ key, feeds }) {
    const tensors = Object.entries(feeds).map(([name, [type, dims, data]]) => [
      name,
      new ort.Tensor(type, new ARRAYS[type](bytes(data).buffer), dims),
    ]);
    const session = sessions.get(key);
    const results = await session.run(Object.fromEntries(tensors));
    return session.outputNames.map((name) => {
      const { type, dims, data } = results[name];
      return [type, dims, Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64")];
    });
  },
};

(async () => {
  console.log = console.error;
  ort.env.wasm.numThreads = 1;
  for await (const line of require("node:readline").createInterface({ input: process.stdin })) {
    const job = JSON.parse(line);
    let answer;
    try {
      answer = { result: (await jobs[job.kind](job)) ?? null };
    } catch (error) {
      answer = { error: String(error?.message ?? error) };
    }
    process.stdout.write(JSON.stringify(answer) + "\n");
  }
})();
