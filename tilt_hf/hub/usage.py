"""The snippet on a model card that shows how to use the model, with or without tilt_hf."""

_LOAD = """\
from transformers import {auto}, AutoTokenizer

# The model's code is in its folder. After `from tilt_hf import TiltModel`, none of it need be run.
name = {name!r}
tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=True)
model = {auto}.from_pretrained(name, trust_remote_code=True)

"""
_USES = {
    "clm": (
        "AutoModelForCausalLM",
        """\
print(tokenizer.decode(model.generate(max_new_tokens=20, do_sample=True)[0]))""",
    ),
    "mlm": (
        "AutoModelForMaskedLM",
        """\
logits = model(**tokenizer(tokenizer.mask_token, return_tensors="pt")).logits
print(tokenizer.convert_ids_to_tokens(logits[0, 1].topk(3).indices.tolist()))""",
    ),
    "bilm": (
        "AutoModel",
        """\
output = model(**tokenizer("The cat sleeps .", return_tensors="pt"))
print(output.last_hidden_state.shape)  # one vector for each word and each of the two marks""",
    ),
    "classify": (
        "AutoModelForSequenceClassification",
        """\
logits = model(**tokenizer("a b b a", return_tensors="pt")).logits
print(model.config.id2label[int(logits.argmax())])""",
    ),
    "parse": (
        "AutoModel",
        """\
[(heads, relations)] = model.parse([["The", "cat", "sleeps", "."]], tokenizer)
print(heads, relations)  # heads count from 1, and 0 is the root""",
    ),
    "probe": (
        "AutoModel",
        """\
inputs = tokenizer(" ".join(map(str, range(20))), return_tensors="pt")
guesses = model(**inputs, columns=inputs.input_ids.new_tensor([11])).logits[0].argmax(-1)
print(model.config.probe_offsets, tokenizer.convert_ids_to_tokens(guesses.tolist()))""",
    ),
}
_USES["lm"] = _USES["clm"]


def usage(kind: str, name: str) -> str:
    """`kind` is a pretraining objective or a task."""
    auto, lines = _USES[kind]
    return _LOAD.format(auto=auto, name=name) + lines
