"""Export a language model as it comes, and generate with it on ONNX Runtime."""

import numpy as np
import onnxruntime
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import onnxscript_nanfix as nanfix

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(name)
ids = tokenizer("The three primary colours are", return_tensors="pt").input_ids
axes = {"input_ids": {1: "new"}, "cache": {2: "past"}}
nanfix.export(model, (ids,), "lm.onnx", kwargs={"cache": DynamicCache()}, dynamic_shapes=axes)

session = onnxruntime.InferenceSession("lm.onnx")
inputs = session.get_inputs()[1:]
cache = [np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in inputs]
new, tokens = ids.numpy(), []
for _ in range(32):
    past = {x.name: tensor for x, tensor in zip(inputs, cache, strict=True)}
    logits, *cache = session.run(None, {"input_ids": new, **past})
    new = logits[:, -1:].argmax(-1)
    tokens.append(new.item())
print(tokenizer.decode(tokens))
