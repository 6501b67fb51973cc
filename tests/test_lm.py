import pytest
import torch

from cosyvoice import CosyVoice2, EngineError
from cosyvoice.models.base import LmPrompt
from cosyvoice.models.qwen2 import decoder_logits
from tests.support.lm import NO_PROMPT, check_expected_tokens, generate, generate_all
from tests.support.speech import as_on_a_gpu, rewrite


def test_first_log_probabilities(family, stages):
    transcript, text, speech = [stages[name].tolist() for name in ("prompt_text_ids", "text_ids", "prompt_tokens")]
    ids = [*family.lm.whole_layout(LmPrompt((), transcript, speech), text), *stages["speech_tokens"][:3].tolist()]
    expected = torch.from_numpy(stages["first_logprobs"])
    torch.testing.assert_close(decoder_logits(family, ids, 4).log_softmax(dim=1), expected, atol=1e-4, rtol=0)


def test_tokens_match_the_reference(tts, stages):
    check_expected_tokens(tts, stages)


def test_the_interleaved_layout(family):
    ids = family.lm
    text, speech = list(range(12)), list(range(100, 140))
    first, second, rest = ids.text_ids(text[:5]), ids.text_ids(text[5:10]), ids.text_ids(text[10:])
    assert (ids.outputs, ids.start) == (6564, 6564 + 512)
    assert ids.interleaved_layout(NO_PROMPT, text, speech[:19]) == (
        [ids.start, *first, *speech[:15], *second, *speech[15:19]],
        11,
    )
    complete = [ids.start, *first, *speech[:15], *second, *speech[15:30], *rest, ids.task, *speech[30:]]
    assert ids.interleaved_layout(NO_PROMPT, text, speech) == (complete, 0)


@pytest.mark.parametrize(
    ("text", "prompt"), [("Go on.", NO_PROMPT), (["Go ", "on."], NO_PROMPT), (list("Go on."), LmPrompt((), range(90)))]
)
def test_generation_is_cut_at_20_tokens_per_text_token(endless, text, prompt):
    result = generate(endless, text, prompt)
    assert (len(result.tokens), result.finish_reason) == (120, "length")


def test_the_end_is_barred_for_2_tokens_per_text_token(model_copy):
    def eager_to_end(state):
        state["llm_decoder.bias"][6563] = 500
        return state

    rewrite(model_copy / "llm.pt", eager_to_end)
    with CosyVoice2(model_copy, device="cpu") as tts:
        assert len(generate(tts, "Go on now.", LmPrompt((), b"not counted")).tokens) == 20
        assert len(generate(tts, ["Go on now."]).tokens) == 30  # two whole groups
        assert len(generate(tts, ["Go."]).tokens) == 0
        assert [len(chunk.samples) for chunk in tts.stream(iter(["Go."]), interleave=True)] == [0]


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(endless, monkeypatch):
    jobs = [
        ("One.", NO_PROMPT, 1),
        ("One.", NO_PROMPT, 2),
        (["Thr", "ee too."], NO_PROMPT, 3),
        ("4", LmPrompt((), b"x", [5] * 60), 4),
    ]
    alone = [generate(endless, *job).tokens for job in jobs]
    lm, sizes = endless._engine.parts.lm, []
    step = lm._next_tokens
    monkeypatch.setattr(lm, "_next_tokens", lambda batch: sizes.append(len(batch)) or step(batch))
    assert [result.tokens for result in generate_all(endless, jobs)] == alone
    assert max(sizes) == 4
    assert alone[0] != alone[1]


def test_interleaved_groups_reuse_the_cache(endless, monkeypatch):
    lengths, decoder = [], endless._engine.parts.lm._runner
    run = decoder.step
    monkeypatch.setattr(decoder, "step", lambda rows: lengths.extend(len(row.ids) for row in rows) or run(rows))
    generate(endless, ["Fifteen letters"])
    assert max(lengths) == 6


def test_padded_passes_in_the_buffers_of_graphs_give_the_same_tokens(endless, endless_model, monkeypatch):
    jobs = [("One.", LmPrompt(b"x" * 300), 1), (["Thr", "ee too."], NO_PROMPT, 3), ("4", LmPrompt(speech=[5] * 245), 4)]
    expected = [generate(endless, *job).tokens for job in jobs]
    as_on_a_gpu(monkeypatch)
    with CosyVoice2(endless_model, device="cpu") as tts:
        assert "CUDA graphs" in tts.status().lm
        assert [result.tokens for result in generate_all(tts, jobs)] == expected


def test_requests_that_outgrow_the_cache_take_turns_and_give_the_same_tokens(endless, endless_model, monkeypatch):
    jobs = [("Go on now.", LmPrompt(b"x" * 100), seed) for seed in range(3)]
    expected = [generate(endless, *job).tokens for job in jobs]
    with CosyVoice2(endless_model, device="cpu") as tts:
        lm, released = tts._engine.parts.lm, []
        lm._free_blocks, release = [1, 2, 3, 4], lm._release
        monkeypatch.setattr(lm, "_release", lambda sequence: released.append(sequence.closed) or release(sequence))
        assert [result.tokens for result in generate_all(tts, jobs)] == expected
        assert not all(released)
        lm._collect_blocks()
        assert sorted(lm._free_blocks) == [1, 2, 3, 4]


def test_a_failure_in_a_batch_reaches_only_its_own_request(endless, monkeypatch):
    expected = generate(endless, "Fine.").tokens
    lm = endless._engine.parts.lm
    step = lm._next_tokens

    def breaking(batch):
        if any(sequence.request.sampling.seed == 13 and len(sequence.drawn) == 9 for sequence in batch):
            raise MemoryError("no room")
        return step(batch)

    monkeypatch.setattr(lm, "_next_tokens", breaking)
    broken, fine = generate_all(endless, [("Broken.", NO_PROMPT, 13), ("Fine.", NO_PROMPT, 0)])
    assert isinstance(broken, EngineError)
    assert isinstance(broken.__cause__, MemoryError)
    assert fine.tokens == expected


def test_weights_that_give_nan_are_an_error(model_copy):
    rewrite(model_copy / "llm.pt", lambda state: state | {"llm_decoder.bias": state["llm_decoder.bias"] * torch.nan})
    with CosyVoice2(model_copy, device="cpu") as tts, pytest.raises(EngineError, match="not finite"):
        tts.speak("Hello.")
