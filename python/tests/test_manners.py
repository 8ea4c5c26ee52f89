"""What Python's users expect of any call: exceptions, threads, Ctrl-C and progress."""

import _thread
import copy
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import PROMPT, TASK, TOKENS, same

import residuum

Z = "blocks.1.attn.hook_z"


class Own(Exception):
    pass


def test_an_exception_in_a_hook_or_a_metric_comes_back_as_itself(model):
    error = Own("mine")

    def fail(*_, **__):
        raise error

    for call in (lambda: model.run_with_hooks(TOKENS, [(Z, fail)]), lambda: model.sweep(TASK, metric=fail)):
        with pytest.raises(Own) as raised:
            call()
        assert raised.value is error
        assert raised.traceback[-1].name == "fail"
    assert model(TOKENS).shape == (2, 5, 97)


def test_a_hook_runs_on_the_callers_thread_and_may_call_the_model(model):
    threads = []

    def from_other_prompts(z, hook):
        threads.append(threading.get_ident())
        return model.run_with_cache(TOKENS[::-1])[1][Z]

    expected = model.trace(TOKENS).resume(residuum.patch(Z, model.trace(TOKENS[::-1])))
    same(model.run_with_hooks(TOKENS, [(Z, from_other_prompts)]), expected)
    assert threads == [threading.get_ident()]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda model: model([]), residuum.InputError, "empty|no tokens"),
        (lambda model: model(""), residuum.InputError, "empty|no tokens"),
        (lambda model: model([97]), residuum.InputError, "97"),
        (lambda model: model([-1]), residuum.InputError, "-1 is not a token id"),
        (lambda model: model([1] * 65), residuum.InputError, "64"),
        (lambda model: model([1.5]), TypeError, "float64"),
        (lambda model: model(None), TypeError, "NoneType"),
        (lambda model: model(np.ones((1, 1, 1), int)), residuum.InputError, "shape"),
        (lambda model: model(TOKENS, "probs"), residuum.InputError, "return_type"),
        (lambda model: model.to_string([10**6]), residuum.InputError, "1000000"),
        (lambda model: model.run_with_cache(TOKENS, names_filter="hook_y"), residuum.InputError, "hook_y"),
        (lambda model: model.run_with_hooks(TOKENS, [(Z, lambda z, hook: z[0])]), residuum.InputError, "shape"),
        (lambda model: model.run_with_hooks(TOKENS, [(Z, lambda z, hook: "z")]), TypeError, "real numbers"),
        (lambda model: model.run_with_hooks(TOKENS, [(Z, 3)]), TypeError, "not a function"),
        (lambda model: model.run_with_hooks(TOKENS, (Z, print)), TypeError, "list of pairs"),
        (lambda model: model.run_with_cache(TOKENS)[1]["z"], KeyError, "needs a layer"),
        (lambda model: model.run_with_cache(TOKENS)[1]["z", -3], KeyError, "2 layers"),
        (lambda model: model.run_with_cache(TOKENS, names_filter="z")[1]["scale"], KeyError, "ln_final.hook_in"),
        (lambda model: residuum.zero(Z, head=np.arange(4) == 2), TypeError, "flatnonzero"),
        (lambda model: residuum.zero(Z, at=[True, False]), TypeError, "flatnonzero"),
        (lambda model: setattr(model, "W_U", 0), AttributeError, "with_neuron"),
        (lambda model: setattr(model.blocks[0].attn, "W_O", 0), AttributeError, "read-only"),
        (lambda model: setattr(model.ln_final, "w", 0), AttributeError, "read-only"),
        (lambda model: model.track(PROMPT, " Mary"), FileNotFoundError, "in a list"),
        (lambda model: model.under(residuum.add(Z, np.ones((12, 4)))), residuum.InputError, "4, 12"),
        (lambda model: model.run_with_cache([[1], [1, 2]])[1].stack_activation("z"), residuum.InputError, "lengths"),
        (lambda model: residuum.heat_map([1.0], ["value"]), residuum.InputError, "name of its own"),
        (lambda model: model.generate(TOKENS, 2**62), residuum.InputError, "context|limit"),
        (lambda model: model.generate(TOKENS, -1), residuum.InputError, "max_new_tokens"),
        (lambda model: model.generate(TOKENS, temperature=-1), residuum.InputError, "temperature"),
        (lambda model: model.under("zero head 1.9"), residuum.InputError, "4 heads"),
        (lambda model: model.under("erase head 1.1"), residuum.InputError, "erase"),
        (lambda model: model.under(residuum.add(("resid_pre", 0), [1.0])), residuum.InputError, "48"),
        (lambda model: model.under(residuum.patch(Z, {})), residuum.InputError, "Trace.resume"),
        (lambda model: model.trace(TOKENS).resume(residuum.zero(Z, at=9)), residuum.InputError, "9"),
        (lambda model: model.trace(TOKENS).resume(residuum.patch(Z, np.ones(3))), residuum.InputError, "batch"),
        (lambda model: model.unembed(np.ones(5)), residuum.InputError, "48"),
        (lambda model: model.sweep("missing.jsonl"), FileNotFoundError, "missing.jsonl"),
        (lambda model: model.sweep([]), residuum.InputError, "no prompts"),
        (lambda model: model.sweep([PROMPT]), residuum.InputError, "answer"),
        (lambda model: model.sweep(TASK, site="nose"), residuum.InputError, "nose"),
        (lambda model: model.sweep(TASK, metrics="kl"), TypeError, "metrics"),
        (lambda model: model.sweep(TASK, metric=lambda logits, example: None), TypeError, "NoneType"),
        (lambda model: model.sweep(TASK, metric=lambda logits, example: np.nan), residuum.InputError, "NaN"),
        (lambda model: residuum.set_num_threads(0), residuum.InputError, "from 1"),
    ],
)
def test_bad_input_is_an_exception_that_names_the_cause(model, call, kind, message):
    with pytest.raises(kind, match=message):
        call(model)


def test_a_result_past_the_budget_is_refused_before_it_is_made(folder):
    with pytest.raises(MemoryError, match="names_filter"):
        residuum.Model.load(folder, memory=1 << 20).run_with_cache(np.ones((50, 64), int))


def test_a_slip_in_a_task_is_a_warning_at_the_callers_line(model):
    with pytest.warns(UserWarning, match="space") as caught:
        model.sweep([{"clean": PROMPT + " ", "answer": " Mary"}], site="mlp", source="zero", metric="logprob")
    assert caught[0].filename == __file__


def test_a_hook_that_is_never_called_is_a_warning(model):
    with pytest.warns(UserWarning, match="never called"):
        model.run_with_hooks(TOKENS, [(lambda name: name.endswith("hook_y"), print)])
    with pytest.warns(UserWarning, match="names_filter"):
        model.run_with_cache(TOKENS, names_filter=lambda name: False)


def test_a_cache_can_be_pickled_and_a_model_copied(model):
    cache = model.run_with_cache(TOKENS)[1]
    same(pickle.loads(pickle.dumps(cache))["pattern", -1], cache["pattern", 1])
    other = copy.deepcopy(model)
    other.add_hook(Z, lambda z, hook: z * 0)
    same(other(TOKENS), model.under("zero head 1.0..4")(TOKENS))


def test_threads_share_a_model_and_their_number_changes_no_bit(model):
    expected = model.under("zero head 1.0..4")(TOKENS)
    with ThreadPoolExecutor(4) as pool:
        for logits in pool.map(lambda _: model.run_with_hooks(TOKENS, [(Z, lambda z, hook: z * 0)]), range(32)):
            same(logits, expected)
    before = residuum.get_num_threads()
    residuum.set_num_threads(3)
    assert residuum.get_num_threads() == 3
    same(model.under("zero head 1.0..4")(TOKENS), expected)
    residuum.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_run_the_model(model):
    expected = model(TOKENS)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if np.array_equal(model(TOKENS), expected) else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.gpt2
def test_another_thread_runs_during_a_long_call_and_ctrl_c_stops_it(gpt2, capsys):
    # A shell starts its background jobs with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupted_at = []

    def interrupt():
        interrupted_at.append(time.monotonic())
        _thread.interrupt_main()

    # This sweep would take minutes, and the timer's thread needs the GIL to fire.
    threading.Timer(2, interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        gpt2.sweep("@ioi:512")
    assert time.monotonic() - interrupted_at[0] < 1
    assert "running" in capsys.readouterr().err

    # The work has stopped, too.
    time.sleep(3)
    used = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - used < 0.05
    assert gpt2("Hello").shape == (1, 1, 50257)


def test_nothing_but_numpy_is_imported(folder):
    script = f"""
import sys
before = set(sys.modules)
import residuum
residuum.Model.load({str(folder)!r}).sweep({TASK!r})._repr_html_()
print(*sorted({{name.split(".")[0] for name in sys.modules.keys() - before}} - sys.stdlib_module_names))
"""
    imported = subprocess.check_output([sys.executable, "-P", "-c", script], text=True)
    assert {name for name in imported.split() if not name.startswith(("_", "cython"))} == {"numpy", "residuum"}
