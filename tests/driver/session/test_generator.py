import json
import subprocess
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import pyqpipe
from checkpoints import config_of, logits_of, random_tensors, write_checkpoint
from command_line import command
from models import Net
from pyqpipe.session.generation.cache import CachingSession
from pyqpipe.session.generation.sampling import Sampler
from pyqpipe.session.generation.text import Tokenizer, render_chat
from pyqpipe.session.language import Language

CONFIG = config_of("llama")
TENSORS = dict(random_tensors(CONFIG))
HELLO = [{"role": "user", "content": "Grüß"}]
HELLO_TOKENS = [256, *"user:Grüß".encode(), 258, 256, *b"assistant:"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_checkpoint(folder, CONFIG, TENSORS)
    np.savez(folder / "data.npz", input_ids=np.random.default_rng(0).integers(0, 256, (10, 12)))
    arguments = "--recipe", "float", "--data", folder / "data.npz", "-o", folder / "chat.vmfb", "--json"
    result = command("build", folder, *arguments)
    assert result.code == 0, result.err
    assert json.loads(result.out)["validation"]["samples"] == 2
    return folder / "chat.vmfb"


@pytest.fixture
def generator(built):
    return pyqpipe.Generator(built, threads=1, context=400)


def greedy(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(logits_of(CONFIG, TENSORS, tokens)[-1].argmax()))
    return tokens[-count:]


def text_of(tokens):
    return bytes(token for token in tokens if token < 256).decode(errors="replace")


def test_feed_gives_the_logits_that_are_asked_for(generator):
    ids = np.random.default_rng(1).integers(0, 261, 301)
    expected = logits_of(CONFIG, TENSORS, ids)
    np.testing.assert_allclose(generator.feed(ids[:300]), expected[299], atol=3e-4)
    np.testing.assert_allclose(generator.feed(ids[300:].tolist()), expected[300], atol=3e-4)
    generator.reset()
    np.testing.assert_allclose(generator.feed(ids[:257], all_logits=True), expected[:257], atol=3e-4)


def test_a_chat_is_greedy_and_ends_at_a_stop_token(generator, built):
    expected = greedy(HELLO_TOKENS, 12)
    assert "".join(generator.generate(HELLO, max_tokens=12)) == text_of(expected)
    assert (generator.tokens, generator.was_cut) == ((*HELLO_TOKENS, *expected), True)
    stopped = "".join(generator.generate(HELLO, stop_tokens=[expected[4]]))
    assert (stopped, generator.was_cut) == (text_of(expected[: expected.index(expected[4])]), False)
    assert command("generate", built, "Grüß", "--max-tokens", 12).out == text_of(expected) + "\n"
    assert command("generate", built, "a", "--raw", "--max-tokens", 3).out == text_of(greedy(b"a", 3)) + "\n"


def test_a_later_turn_computes_only_what_is_new(generator):
    list(generator.generate(HELLO, 3))
    later = [*HELLO, {"role": "assistant", "content": "?"}, {"role": "user", "content": "!"}]
    with mock.patch.object(CachingSession, "_call", autospec=True, side_effect=CachingSession._call) as calls:
        answer = "".join(generator.generate(later, 4))
    new = [*b"?", 258, 256, *b"user:!", 258, 256, *b"assistant:"]
    assert calls.call_args_list[0].args[1] == new
    assert answer == text_of(greedy(HELLO_TOKENS + new, 4))


def test_answers_that_are_read_in_turns_stay_apart(generator):
    first, second = (generator.generate(text, 8, temperature=1, seed=3) for text in ("one", "two"))
    pieces = [next(first), next(second)]
    alone = ["".join(generator.generate(text, 8, temperature=1, seed=3)) for text in ("one", "two")]
    assert [pieces[0] + "".join(first), pieces[1] + "".join(second)] == alone
    assert "".join(generator.generate("one", 8, temperature=1, seed=4)) != alone[0]


def test_text_past_the_context_is_refused_and_loses_nothing(built):
    generator = pyqpipe.Generator(built, threads=1, context=6)
    generator.feed([1, 2, 3])
    for call in (lambda: generator.feed([4] * 4), lambda: generator.generate("seven!")):
        with pytest.raises(pyqpipe.Error, match="needs 7 tokens, and the context holds 6"):
            call()
    np.testing.assert_allclose(generator.feed([4]), logits_of(CONFIG, TENSORS, [1, 2, 3, 4])[-1], atol=3e-4)
    with pytest.raises(pyqpipe.Error, match="needs 7 tokens"):
        list(generator.generate("four", 3))
    assert "the context of 6 tokens is full" in command("generate", built, "four", "--raw", "--context", 6).err
    with pytest.raises(pyqpipe.Error, match="from 1 to the 512 tokens"):
        pyqpipe.Generator(built, context=513)


def test_bad_input_is_named(generator, built):
    net = Net()
    for message, call in {
        "no token 261": lambda: generator.feed([1, 261]),
        "flat list": lambda: generator.feed([]),
        "whole numbers": lambda: generator.feed("text"),
        "prompt is empty": lambda: generator.generate(""),
        "not valid Unicode": lambda: generator.generate("a\udcff"),
        "list of messages": lambda: generator.generate(["hello"]),
        "No robots": lambda: generator.generate([{"role": "robot", "content": ""}]),
        "temperature": lambda: generator.generate("a", temperature=-1),
        "top_p": lambda: generator.generate("a", top_p=0),
        "max_tokens": lambda: generator.generate("a", -1),
        "not made from a language model": lambda: pyqpipe.Generator(
            pyqpipe.compile(net.model(net.Relu(net.input("x", [2]))))
        ),
        "cannot be 'int4'": lambda: pyqpipe.compile(built.parent, cache="int4"),
    }.items():
        with pytest.raises(pyqpipe.Error, match=message):
            call()


def test_a_failed_build_writes_nothing(built, tmp_path):
    arguments = "--data", built.with_name("data.npz"), "--recipe", "float", "-o", tmp_path / "chat.vmfb"
    with mock.patch("pyqpipe.compile", return_value=pyqpipe.Compiled(built)):
        assert command("build", built.parent, *arguments, "--min-snr", 200).code == 1
    assert not list(tmp_path.iterdir())


def test_generating_imports_no_compiler(built):
    program = (
        f"import pyqpipe, sys; list(pyqpipe.Generator({str(built)!r}, 1).generate({HELLO!a}, 2));"
        "assert not {'torch_mlir', 'onnx', 'onnxruntime', 'torch', 'iree.compiler', 'rich'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_character_is_never_split(built):
    tokenizer = Tokenizer(built.with_name("tokenizer.json").read_bytes())
    assert list(tokenizer.stream([*"é".encode()], [*"a🙂".encode(), 256, 260, *"ß".encode()])) == ["a", "🙂", "ß"]


def test_a_template_stays_in_its_sandbox():
    def render(template):
        return render_chat(Language(8, [], {}, template), [{"role": "user", "content": "{{ 1 + 1 }} é"}])

    assert render("{% generation %}{{ messages[0].content | tojson }}{%- endgeneration %}") == '"{{ 1 + 1 }} é"'
    for template in ("{{ ''.__class__.__mro__ }}", "{{ messages.pop() }}"):
        with pytest.raises(pyqpipe.Error, match="unsafe"):
            render(template)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ((1, None, 1), [2, 4, 1, 3]),
        ((0.5, None, 1), [4, 16, 1, 9]),
        ((1, 3, 1), [2, 4, 0, 3]),
        ((1, None, 0.71), [2, 4, 0, 3]),
        ((1, 3, 0.71), [0, 4, 0, 3]),
        ((1e-320, None, 1), [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_its_distribution(options, weights):
    sample = Sampler(*options, seed=0)
    counts = Counter(sample(np.log(np.float32([2, 4, 1, 3]))) for _ in range(1500))
    assert counts.keys() == set(np.flatnonzero(weights))
    np.testing.assert_allclose(
        [counts[token] / 1500 for token in range(4)], np.divide(weights, sum(weights)), atol=0.04
    )
