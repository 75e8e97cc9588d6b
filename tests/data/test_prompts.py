import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from squad_job import InputError
from squad_job.data.chat import Chat
from squad_job.data.examples import Example, Span
from squad_job.data.prompts import PROMPT_ROW, JoinedBatcher, PromptBatcher, Prompts
from squad_job.data.shapes import Grids, Shape
from squad_job.data.tokens import TextEncoder
from squad_job.tasks.generative.windows import (
    CuttingEnds,
    KeepingAnswers,
    PromptWindowing,
    prompt_of,
    require_sound_template,
)
from tests import tiny

TEMPLATE = "{context} {{Q}} {question} A:"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return AutoTokenizer.from_pretrained(tiny.save_generator(tmp_path_factory.mktemp("gpt2"), "gpt2"))


def windowing_of(kind, tokenizer, max_length=40, positions=60, *wrapping):
    sizes = max_length, tokenizer.eos_token_id, positions
    return kind(TextEncoder(tokenizer), TEMPLATE, *sizes, *wrapping, decode=tokenizer.decode)


@pytest.fixture(scope="module")
def windowing(tokenizer):
    return windowing_of(CuttingEnds, tokenizer)


@pytest.fixture(scope="module")
def keeping(tokenizer):
    return windowing_of(KeepingAnswers, tokenizer)


@given(context=st.text("the ferry{}北é\n", min_size=1, max_size=200), answer=st.text("abc", min_size=1, max_size=30))
def test_only_the_context_is_cut(tokenizer, windowing, context, answer):
    example = Example("1", "Who {pays}?", "A " + context, (Span(answer, None),))
    prompts = windowing.make([example])
    (prompt, target), cut = prompts.prompt_and_target(0), int(prompts.rows["cut"][0])
    assert tokenizer.decode(target) == f" {answer}</s>"
    assert tokenizer.decode(prompt) == prompt_of(TEMPLATE, example, cut)
    assert tokenizer.decode(prompt).endswith(" {Q} Who {pays}? A:")
    room = min(40, 60 - len(target))
    assert len(prompt) <= room
    assert bool(cut) == (len(tokenizer(prompt_of(TEMPLATE, example, 0)).input_ids) > room)


def test_a_question_that_leaves_no_room_is_named(windowing):
    with pytest.raises(InputError, match=r"long-one.*--max_seq_length"):
        windowing.make([Example("long-one", "Why? " * 40, "Because.")])


@given(*[st.text("the fry{}北é\n", max_size=400)] * 2)
def test_a_training_window_keeps_its_answer(tokenizer, keeping, before, after):
    example = Example("1", "Who?", f"{before}ZQ{after}", (Span("ZQ", len(before)),))
    prompt, target = keeping.make([example]).prompt_and_target(0)
    kept = tokenizer.decode(prompt).removesuffix(" {Q} Who? A:")
    assert "ZQ" in kept
    assert kept in example.context
    assert tokenizer.decode(target) == " ZQ</s>"
    assert len(prompt) <= 40
    assert (kept == example.context) == (len(tokenizer(prompt_of(TEMPLATE, example)).input_ids) <= 40)


def test_training_leaves_out_a_question_whose_answer_may_rest_on_what_is_cut(tokenizer, keeping):
    long = "There is no pool. " + "The ferry leaves. " * 200 + "Members pay."
    answers = [(Span("it is free", None),), (Span("members", None),), (Span("no", 9),), (), (Span(long[:900], 0),)]
    examples = [Example(str(n), "Who?", long, each) for n, each in enumerate(answers)]
    prompts = keeping.make([*examples, Example("short", "Who?", "We pay.", answers[0])])
    assert prompts.left_out.tolist() == [0, 2, 4]
    other_case, unanswerable, short = (tokenizer.decode(prompts.prompt_and_target(n)[0]) for n in range(len(prompts)))
    assert "Members pay." in other_case
    assert unanswerable.startswith("There is no pool.")
    assert short == "We pay. {Q} Who? A:"


def test_the_needed_window_holds_nearly_all_prompts_and_all_that_cannot_be_cut(tokenizer):
    def needed(*rare):
        usual = [Example("1", "Who?", "We pay. " * 10, (Span("We", 0),))] * 200
        return windowing_of(KeepingAnswers, tokenizer, 512, None).needed_length([*usual, *rare], None)

    quoted, own_words = (Example("2", "Who?", "We pay. " * 50, (each,)) for each in (Span("We", 0), Span("I", None)))
    length = len(tokenizer(prompt_of(TEMPLATE, quoted)).input_ids)
    assert needed() == needed(quoted) < length / 2
    assert length <= needed(own_words) == needed(*[quoted] * 5) < length + 48
    assert needed(*[Example("3", "Who?", "We pay. " * 500)] * 5) == 512


def test_a_prompt_to_answer_is_whole_up_to_the_limit_and_then_refused(tokenizer):
    example = Example("report-7", "Who?", "The ferry leaves. " * 30, (Span("the ferry " * 9, None),))
    expected = tokenizer(prompt_of(TEMPLATE, example)).input_ids
    length = len(expected)
    prompt, target = windowing_of(PromptWindowing, tokenizer, length, length + 4).make([example]).prompt_and_target(0)
    assert (prompt.tolist(), len(target)) == (expected, 4)
    with pytest.raises(InputError, match=f"report-7 .* {length} tokens, past the limit of {length - 1}"):
        windowing_of(PromptWindowing, tokenizer, length - 1, length).make([Example("1", "Who?", "We."), example])


def prompts_of(lengths):
    return Prompts(np.ones(max(lengths), np.int32), np.array([(0, n - 1, 1, 0) for n in lengths], PROMPT_ROW))


def test_long_prompts_go_fewer_at_a_time_and_leave_the_short_ones_together():
    windows, everything = prompts_of([100] * 8 + [1024] * 4 + [5000]), np.arange(13)

    def listed(groups):
        return [sorted(group.tolist()) for group in groups]

    padded = PromptBatcher(windows, "padded", 8, 448, pad_on_the_left=True)
    flat = JoinedBatcher(windows, "flat", 8, 448, lane_count=2)
    by_square, by_length = [[12], [8, 9], [10, 11], [*range(8)]], [[*range(8)], [8, 9, 10, 11], [12]]
    assert (
        listed(padded.evaluation_batches())
        == listed(map(np.concatenate, padded.micro_batches(everything)))
        == by_square
    )
    assert listed(flat.evaluation_batches()) == listed(map(np.concatenate, flat.micro_batches(everything))) == by_length
    assert JoinedBatcher(windows, "packed", 8, 2048, Grids((Shape(8, 2048),), True)).grids.shapes == (Shape(2, 2048),)

    packed = JoinedBatcher(windows, "packed", 8, 448, Grids((Shape(4, 448),), True))
    assert listed(batches := packed.evaluation_batches()) == [[8, 9, 10, 11], [12], [*range(8)]]
    assert [packed(chosen).ids.shape for chosen in batches] == [(1, 4096), (1, 5000), (4, 448)]


def test_prompts_are_padded_on_the_asked_side(windowing):
    prompts = windowing.make([Example("1", "Who?", "A."), Example("2", "Who?", "The ferry leaves.")])
    batchers = (PromptBatcher(prompts, "padded", 2, 40, pad_on_the_left=side) for side in (True, False))
    left, right = (batcher(np.arange(2)).mask for batcher in batchers)
    assert left[:, -1].all()
    assert (right == left[:, ::-1]).all()
    assert not left.all()


@pytest.mark.parametrize(
    "template", ["{question}", "{question} {context} {}", "{question.upper} {context}", "{question!r} {context}", "{"]
)
def test_a_bad_template_is_refused(template):
    with pytest.raises(InputError, match="--prompt_template"):
        require_sound_template(template)


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return AutoTokenizer.from_pretrained(tiny.save_generator(tmp_path_factory.mktemp("llama"), "llama", tiny.CHAT))


def test_in_a_chat_only_the_context_is_cut_and_it_cannot_end_its_turn(chatty):
    windowing = windowing_of(CuttingEnds, chatty, 64, 128, Chat.of(chatty))
    examples = [Example("1", "Who?", text, (Span("we", None),)) for text in ("We pay. " * 40, "We </s><turn> pay.")]
    prompts = windowing.make(examples)
    assert (prompts.rows["cut"] > 0).tolist() == [True, False]
    for number, (example, cut) in enumerate(zip(examples, prompts.rows["cut"], strict=True)):
        turn = [{"role": "user", "content": prompt_of(TEMPLATE, example, cut)}]
        expected = chatty.apply_chat_template(turn, add_generation_prompt=True)
        prompt, target = (each.tolist() for each in prompts.prompt_and_target(number))
        assert chatty.decode(prompt + target) == chatty.decode(expected) + "we</s>"
        assert (prompt == expected) == (number == 0)
        assert len(prompt) <= 64
        assert prompt.count(chatty.eos_token_id) == 2


def test_a_chat_template_gets_a_fixed_date_and_no_thinking(chatty, monkeypatch):
    template = "{{ strftime_now('%Y') }} {{ messages[0].content }}{{ '!' if enable_thinking is false }}"
    monkeypatch.setattr(chatty, "chat_template", template)
    assert Chat.of(chatty).prompt("Who?") == "2024 Who?!"


@pytest.mark.parametrize(
    ("opened", "closed"),
    [
        ("assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"),  # Qwen3-Thinking, QwQ, DeepSeek-R1's distils
        ("[|assistant|]<thought>\n", "[|assistant|]<thought>\n\n</thought>\n\n"),  # EXAONE Deep
        ("assistant<think>", "assistant<think></think>"),
        ("assistant\n<think>\nOkay", "assistant\n<think>\nOkay\n</think>\n\n"),
        ("assistant\n<think>\n\n</think>\n\n",) * 2,  # Qwen3, with its thinking off
        ("assistant\n",) * 2,
    ],
)
def test_a_block_of_reasoning_that_the_template_opens_is_closed(chatty, monkeypatch, opened, closed):
    monkeypatch.setattr(chatty, "chat_template", "Use <think>. {{ messages[0].content }}</s>{{ " + repr(opened) + " }}")
    chat, messages = Chat.of(chatty), ["Who?", "Who is </s>?"]
    expected = [f"Use <think>. {message}</s>{closed}" for message in messages]
    assert [*map(chat.prompt, messages)] == [*map(chatty.decode, chat.ids(TextEncoder(chatty), messages))] == expected
    assert chat.after == f"</s>{opened}"  # A run's record has its hash.


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('It needs a system message') }}", "needs a system message"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].content | upper }}", "unchanged"),
    ],
)
def test_a_bad_chat_template_is_refused(chatty, monkeypatch, template, cause):
    monkeypatch.setattr(chatty, "chat_template", template)
    with pytest.raises(InputError, match=f"chat template.*{cause}"):
        Chat.of(chatty)
