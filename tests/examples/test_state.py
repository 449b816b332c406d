"""The examples that keep state, on tiny models with the real ones' inputs and outputs."""

import wave

import numpy as np
import onnx
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import transcribe
from tests.examples.test_examples import example
from tests.onnx_text import parse
from tests.tiny_llama import WORDS, Oracle, rename, tiny_llama


def record(path, samples):
    with wave.open(str(path), "wb") as recording:
        recording.setparams((1, 2, 16000, 0, "NONE", ""))
        recording.writeframes((np.asarray(samples) * 32767).astype("<i2").tobytes())
    return path


def tone(hertz, samples):
    return np.sin(2 * np.pi * hertz * np.arange(samples) / 16000) / 2


def save_tokenizer(folder, words):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens([word for word in words if word.startswith("<|")])
    tokenizer.save(str(folder / "tokenizer.json"))


def test_detect_voice(server, tmp_path):
    """The detector's level rises at once and halves with each chunk, so only its state delays the end."""
    text = """g (float[?, ?] input, float[2, ?, 128] state, int64 sr)
                => (float[?, 1] output, float[2, ?, 128] stateN) {
        peak = ReduceMax(input, last); level = Mul(peak, gain); faded = Mul(state, half)
        stateN = Max(faded, level)
        both = ReduceMax(stateN, last); output = ReduceMax <keepdims = 0> (both, first)
    }"""
    constants = {"last": [-1], "first": [0], "gain": np.float32(8), "half": np.float32(0.5)}
    onnx.save(parse(text, **constants), tmp_path / "vad.onnx")
    speech = record(tmp_path / "speech.wav", [*np.zeros(5120), *tone(440, 5000), *np.zeros(8000)])
    lines = example("detect_voice.py", tmp_path / "vad.onnx", speech, "--address", server.address)
    assert lines == ["0.32 s: speech starts", "0.74 s: speech ends"]


def test_generate(server, tmp_path):
    (tmp_path / "model.onnx").write_bytes(model := tiny_llama())
    save_tokenizer(tmp_path, [f"w{n}" for n in range(WORDS)])
    oracle, ids = Oracle(model), [3, 1, 4]
    for _ in range(12):
        ids.append(int(oracle.run([ids[oracle.length :]])[0, -1].argmax()))
    lines = example("generate.py", tmp_path, "w3 w1 w4", "--tokens", 12, "--address", server.address)
    assert lines == [" ".join(f"w{n}" for n in ids)]


def save_tiny_whisper(folder):
    """It says the number of the loudest band, and then counts down to 0, which ends the text.

    As in Optimum's merged decoder, the branch for later steps gives an empty tensor for the encoder's cache.
    """
    encoder = """g (float[batch, 80, 3000] input_features) => (float[batch, 1, 1] last_hidden_state) {
        levels = ReduceMean(input_features, last); band = ArgMax <axis = 1> (levels)
        last_hidden_state = Cast <to = 1> (band)
    }"""
    decoder = """g (int64[batch, tokens] input_ids, float[batch, frames, 1] encoder_hidden_states,
                    float[batch, past, 1] own, float[batch, frames_out, 1] cross, bool[1] use_cache_branch)
                    => (float[batch, 1, 80] logits,
                        float[batch, total, 1] own_next, float[batch, ?, 1] cross_next) {
        ids = Cast <to = 1> (input_ids); new = Unsqueeze(ids, last)
        own_next, band, cross_next = If <
            then_branch = later () => (float[?, ?, 1] a, float[?, ?, 1] b, float[?, ?, 1] c) {
                a = Concat <axis = 1> (own, new); b = Identity(cross); c = Identity(nothing)
            }, else_branch = first () => (float[?, ?, 1] d, float[?, ?, 1] e, float[?, ?, 1] f) {
                d = Identity(new); e = Identity(encoder_hidden_states); f = Identity(encoder_hidden_states)
            }> (use_cache_branch)
        length = Shape <start = 1, end = 2> (own_next); said = Cast <to = 1> (length)
        from = Add(band, prompt); word = Sub(from, said); gap = Sub(words, word)
        far = Abs(gap); logits = Neg(far)
    }"""
    constants = {
        "nothing": np.zeros((0, 1, 1), "f"),
        "words": np.arange(80, dtype="f"),
        "prompt": np.float32(4),
    }
    model = parse(decoder, last=[-1], **constants)
    names = {"own": "past_key_values.0.decoder.key", "cross": "past_key_values.0.encoder.key"}
    names |= {f"{name}_next": past.replace("past_key_values", "present") for name, past in names.items()}
    rename(model.graph, names)
    onnx.save(parse(encoder, last=[-1]), folder / "encoder_model.onnx")
    onnx.save(model, folder / "decoder_model_merged.onnx")


def test_transcribe(server, tmp_path):
    """On Slaney's scale, the middle of band 5 is at 223 Hz."""
    save_tiny_whisper(tmp_path)
    save_tokenizer(tmp_path, [transcribe.END, *map(str, range(1, 80)), *transcribe.PROMPT])
    speech = record(tmp_path / "speech.wav", tone(223, 16000))
    assert example("transcribe.py", tmp_path, speech, "--address", server.address) == ["5 4 3 2 1"]
