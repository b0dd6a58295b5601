"""merge, against mergekit and PEFT."""

import json
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
from safetensors.torch import load_file, save_file

from engine.formats import weights as streaming
from entrenar.choices import MergeMethod
from tests.benchmarks.timing import measured
from tests.support import models


def tensors(folder):
    shards = Path(folder).glob("*.safetensors")
    return {name: x for shard in shards for name, x in load_file(shard).items()}


def tuned(folder, base, seed, dtype=torch.float32):
    """Its changes have something in common with every other's, as real fine-tunes' do."""
    shutil.copytree(base, folder)
    common, own = (torch.Generator().manual_seed(n) for n in (99, seed))
    changed = {
        name: (x + sum(0.02 * torch.randn(x.shape, generator=g) for g in (common, own))).to(dtype)
        for name, x in tensors(base).items()
    }
    save_file(changed, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A base and its fine-tunes a, b and c; a16 and so on are in bf16, as the base is."""
    folder = tmp_path_factory.mktemp("family")
    models.save_model(folder / "base", torch.bfloat16, num_hidden_layers=4)
    for seed, name in enumerate("abc"):
        tuned(folder / name, folder / "base", seed)
        tuned(folder / f"{name}16", folder / "base", seed, torch.bfloat16)
    models.save_adapter(folder / "first", folder / "base")
    options = {"r": 2, "use_rslora": True, "target_modules": ["q_proj", "up_proj"]}
    models.save_adapter(folder / "second", folder / "base", **options)
    return folder


@pytest.fixture
def here(entrenar, family, monkeypatch):
    """The family, in the working directory; and every matrix is read in several pieces."""
    for member in family.iterdir():
        Path(member.name).symlink_to(member)
    monkeypatch.setattr(streaming, "CHUNK_SIZE", 500)


def assert_same(ours, theirs):
    ours, theirs = tensors(ours), theirs if isinstance(theirs, dict) else tensors(theirs)
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        torch.testing.assert_close(ours[name], values, rtol=0, atol=2e-6, msg=name)


def with_mergekit(text):
    Path("merge.yaml").write_text(text + "\ndtype: float32\n")
    configuration = MergeConfiguration.model_validate(
        yaml.safe_load(Path("merge.yaml").read_text())
    )
    configuration = MergeConfiguration.model_validate_json(  # it caches models by their names
        re.sub(r'"(base|[abc](16)?)"', rf'"{Path.cwd()}/\1"', configuration.model_dump_json())
    )
    run_merge(configuration, "theirs", MergeOptions(quiet=True, write_model_card=False))
    return "theirs"


TIES = """
merge_method: ties
base_model: base
models:
  - {model: a, parameters: {weight: 0.3, density: [0.9, 0.2]}}
  - model: b
    parameters:
      weight: [{filter: mlp, value: [0.5, 1]}, {value: 0.3}]
parameters: {density: 0.5, int8_mask: true}
"""
STOCK = "merge_method: model_stock\nbase_model: base\nmodels: [{model: a}, {model: b}, {model: c}]"
CONFIGURATIONS = {
    "linear": """
merge_method: linear
models:
  - {model: a, parameters: {weight: [1, 0.2, 0.6]}}
  - {model: b, parameters: {weight: 0.3}}
  - {model: c}
parameters: {weight: 5e-1}
""",
    "linear, not normalized": """
merge_method: linear
base_model: base
models: [{model: a}]
parameters: {weight: 0.7, normalize: false}
""",
    "slerp": """
merge_method: slerp
base_model: b
slices:
  - sources: [{model: a, layer_range: [0, 4]}, {model: b, layer_range: [0, 4]}]
parameters:
  t:
    - {filter: self_attn, value: [0, 0.5, 0.3, 0.7, 1]}
    - {filter: mlp, value: [1, 0.5, 0]}
    - {value: 0.4}
""",
    "task_arithmetic": """
merge_method: task_arithmetic
base_model: base
models:
  - {model: a, parameters: {weight: 1.2}}
  - {model: base}
  - {model: b, parameters: {weight: -0.4}}
parameters: {lambda: 0.8, normalize: true}
""",
    "ties": TIES,
    "ties, rescaled": TIES.replace("int8_mask: true", "rescale: true, normalize: false, lambda: 2"),
    "ties, with a negative weight": TIES.replace("weight: 0.3", "weight: -0.5"),
    "dare_ties, keeping all, where votes cancel exactly": """
merge_method: dare_ties
base_model: base
models: [{model: a16}, {model: b16}]
parameters: {weight: 0.3}
""",
    "model_stock": STOCK,
    "model_stock, by rows": STOCK + "\nparameters: {filter_wise: true}",
    "passthrough": """
merge_method: passthrough
slices:
  - sources: [{model: a, layer_range: [0, 3]}]
  - sources:
      - model: b
        layer_range: [1, 4]
        parameters: {scale: [{filter: o_proj, value: 0}, {filter: layers.3, value: 0.5}]}
""",
    "slices with their own bases": """
merge_method: slerp
slices:
  - sources: [{model: a, layer_range: [0, 1]}, {model: b, layer_range: [2, 3]}]
    base_model: a
    parameters: {t: [0.1, 0.7]}
  - sources: [{model: b, layer_range: [1, 4]}, {model: c, layer_range: [0, 3]}]
    base_model: c
parameters: {t: [0.2, 0.9]}
""",
}


@pytest.mark.slow
@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_a_configuration_gives_what_mergekit_does(entrenar, name):
    theirs = with_mergekit(CONFIGURATIONS[name])
    assert (
        entrenar.json("merge", "merge.yaml", "-o", "ours", "--device", "cpu")["dtype"] == "float32"
    )
    assert_same("ours", theirs)
    ids = torch.arange(9)[None]
    torch.testing.assert_close(
        *(models.load(x)(ids).logits for x in ("ours", theirs)), atol=1e-3, rtol=0
    )


@pytest.mark.slow
@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("method", MergeMethod)
def test_every_method_from_flags_on_every_device(entrenar, device, method):
    inputs, flags, settings = ["a", "b"], ["--base", "base"], "base_model: base"
    if method in ("linear", "passthrough"):
        inputs, flags, settings = inputs[: 1 + (method == "linear")], [], ""
    if method == "slerp":
        flags, settings = ["--weights", "3,1"], "base_model: a\nparameters: {t: 0.25}"
    own = [{"model": name, "parameters": {}} for name in inputs]
    if method not in ("slerp", "model_stock", "passthrough"):
        flags += ["--weights", "0.7,0.4", *["--density", "0.6"] * (method[:4] in ("ties", "dare"))]
        for entry, weight in zip(own, (0.7, 0.4), strict=True):
            entry["parameters"] = {"weight": weight, "density": 0.6}
    command = ["merge", *inputs, "--method", method, *flags, "--dtype", "fp32"]
    entrenar.json(*command, "-o", "ours", "--device", device)
    if method.startswith("dare"):  # whose draws are not PyTorch's, but are alike everywhere
        entrenar.json(*command, "-o", "theirs", "--device", "reference")
    else:
        with_mergekit(f"merge_method: {method}\nmodels: {json.dumps(own)}\n{settings}")
    assert_same("ours", "theirs")


@pytest.mark.usefixtures("here")
def test_ties_keeps_as_many_of_equal_changes_as_mergekit(entrenar):
    """Which of them mergekit keeps is up to an unstable sort."""
    text = "merge_method: ties\nbase_model: base\nmodels: [{model: a16}]\n"
    theirs = tensors(with_mergekit(text + "parameters: {weight: 1, density: 0.4}"))
    entrenar.json("merge", "merge.yaml", "-o", "ours")
    for name, base in tensors("base").items():
        sizes = [(x[name] - base).abs().flatten().sort().values for x in (tensors("ours"), theirs)]
        assert torch.equal(*sizes)


@pytest.mark.usefixtures("here")
def test_dare_drops_at_random_and_restores_the_norm(entrenar):
    def change(output, *flags):
        command = ["merge", "a", "--base", "base", "--method", "dare_linear", "--dtype", "fp32"]
        entrenar.json(*command, "--density", 0.3, "-o", output, *flags)
        return {name: x - base[name] for name, x in tensors(output).items()}

    base = tensors("base")
    first, again, other = change("first-try"), change("again"), change("other", "--seed", 1)
    whole = {name: x.float() - base[name] for name, x in tensors("a").items()}
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        kept, possible = first[name] != 0, whole[name] != 0
        assert kept[possible].float().mean() == pytest.approx(0.3, abs=0.02)
        assert first[name].abs().sum().item() == pytest.approx(
            whole[name].abs().sum().item(), rel=1e-4
        )
        assert np.ptp((first[name] / whole[name])[kept].numpy()) < 1e-2
        assert torch.equal(first[name], again[name])
        independent = (other[name] != 0, kept.roll(14, 0), first["lm_head.weight"].flip(0) != 0)
        assert all((kept & x).float().mean() == pytest.approx(0.09, abs=0.015) for x in independent)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("method", ["linear", "task_arithmetic", "ties"])
def test_adapters_combine_as_their_full_changes(entrenar, method):
    for adapter, name in (("first", "a"), ("second", "b")):
        Path(name).unlink()
        models.load("base", adapter).merge_and_unload().save_pretrained(name)
    settings = "" if method == "linear" else "base_model: base\n"
    text = f"merge_method: {method}\n{settings}parameters: {{weight: 0.5}}\nmodels: "
    theirs = with_mergekit(text + "[{model: a}, {model: b}]")
    flags = ["--method", method, "--weights", 0.5, "--dtype", "fp32"]
    entrenar.json("merge", "first", "second", *flags, "-o", "ours")
    assert_same("ours", theirs)

    Path("merge.yaml").write_text(
        text + "[{model: base+first}, {model: second}]\nout_dtype: float32"
    )
    entrenar.json("merge", "merge.yaml", "-o", "again")
    assert_same("again", theirs)


@pytest.mark.usefixtures("here")
def test_tied_embeddings_stay_tied_unless_a_model_has_its_own_head(entrenar, tmp_path):
    models.save_model(tmp_path / "tied", num_hidden_layers=4, tie_word_embeddings=True)
    tuned(tmp_path / "tied-too", tmp_path / "tied", 0)
    entrenar.json("merge", "tied", "tied-too", "-o", "both")
    both = models.load("both")
    assert both.lm_head.weight is both.model.embed_tokens.weight

    entrenar.json("merge", "tied", "a", "-o", "mixed")
    mean = (tensors("tied")["model.embed_tokens.weight"] + tensors("a")["lm_head.weight"]) / 2
    torch.testing.assert_close(models.load("mixed").lm_head.weight, mean)


def test_the_result_can_chat_and_stop_and_keeps_its_shards(entrenar, tmp_path):
    models.save_model(tmp_path / "base", shard="40KB", template=None, eos_token_id=0)
    models.save_model(tmp_path / "chat", eos_token_id=0)
    entrenar.json("merge", "chat", "--method", "ties", "--base", "base", "-o", "merged")
    assert transformers.AutoTokenizer.from_pretrained("merged").chat_template == models.CHATML
    assert models.load("merged").generation_config.eos_token_id == [2, 0]
    assert len(list(Path("merged").glob("model-*-of-*.safetensors"))) > 2

    Path("merge.yaml").write_text(
        "merge_method: passthrough\nmodels: [{model: chat}]\ntokenizer: {source: base}\n"
        "chat_template: '{% for m in messages %}{{ m.content }}<s>{% endfor %}'"
    )
    entrenar.json("merge", "merge.yaml", "-o", "other")
    assert transformers.AutoTokenizer.from_pretrained("other").chat_template.endswith(
        "<s>{% endfor %}"
    )


LINEAR = "merge_method: linear\nmodels:\n  - model: a\n  - model: b\nparameters:\n  weight: 1\n"
SLICE = "merge_method: passthrough\nslices:\n  - sources:\n    - model: a\n      layer_range: "


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (LINEAR.replace("linear", "della"), 1, "'della' is not supported"),
        (LINEAR + "modules: {}", 7, "'modules' is not supported"),
        (LINEAR + "  densty: 1", 7, "no parameter 'densty'"),
        (LINEAR + "  normalize: 0.5", 7, "true or false"),
        (LINEAR + "dtype: int8", 7, "'int8' is not supported"),
        (LINEAR + "chat_template: vicuna", 7, "auto, chatml, or a template"),
        (LINEAR + "normalize: false", 7, "move it under parameters"),
        (LINEAR.replace("model: b", "{model: b, layer_range: [0, 2]}"), 4, "use slices"),
        (
            LINEAR.replace("weight: 1", "weight: [{filter: self_atn, value: 2}, {value: 1}]"),
            6,
            "matches no tensor; did you mean 'self_attn'",
        ),
        (
            LINEAR.replace("weight: 1", "weight: [{value: 1}, {filter: mlp, value: 2}]"),
            6,
            "the rules above take every tensor",
        ),
        (LINEAR + "tokenizer: {tokens: {x: {source: a}}}", 7, "'tokenizer.tokens'"),
        (LINEAR.replace("weight: 1", "weight: [1, much]"), 6, "a number"),
        (LINEAR.replace("weight: 1", "weight: .nan"), 6, "a number"),
        (
            LINEAR.replace("weight: 1", "weight: [{filter: mlp, value: 1}]"),
            5,
            "needs the parameter weight",
        ),
        (LINEAR.replace("model: b", "model: ./a"), 2, "listed twice"),
        (LINEAR.replace("model: b", "model: ./missing"), 4, "no such folder"),
        (LINEAR.replace("model: b", "model: a+b"), 4, "an adapter after"),
        (LINEAR.replace("model: b", "{model: b, parameters: {normalize: true}}"), 4, "one model"),
        (LINEAR.replace("linear", "ties"), 1, "needs a base_model"),
        (LINEAR.replace("linear", "ties") + "  density: 1.5\nbase_model: base", 7, "from 0 to 1"),
        (SLICE + "[2, 5]", 5, "within its 4 layers"),
        (SLICE + "[0, 2]\n    - {model: b, layer_range: [0, 3]}", 3, "as many layers"),
        ("merge_method: linear", None, "either models or slices"),
    ],
)
def test_a_wrong_configuration_is_refused_at_its_line(entrenar, text, line, cause):
    Path("merge.yaml").write_text(text)
    error = entrenar.refusal("merge", "merge.yaml", "-o", "merged")
    assert cause in error["message"]
    assert (error["file"], error["line"]) == ("merge.yaml", line)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a b --weights 1,2,3", "3 numbers, for 2 models"),
        ("a b --weights 1,x", "'x' is not a number"),
        ("a b --weights 1,-1", "add up to zero"),
        ("a b --density 0.5", "--density has no effect"),
        ("a b --seed 1", "--seed has no effect"),
        ("a b --base base", "--base has no effect"),
        ("first --weights 0.5", "without --method"),
        ("a b --method ties", "needs --base"),
        ("a --method ties", "needs --base"),
        ("a b --method ties --base base --density 2", "at most 1"),
        ("a b c --method slerp", "slerp takes"),
        ("a --method model_stock --base base", "at least 2"),
        ("a merge.yaml", "the only input"),
        ("a b --overwrite -o b", "destroy the input"),
    ],
)
def test_a_wrong_call_is_refused(entrenar, arguments, cause):
    assert cause in entrenar.refusal("merge", "-o", "merged", *arguments.split())["message"]
    assert not list(Path().glob("*merged*"))


def test_models_that_differ_are_refused(entrenar, tiny, tmp_path):
    for cause, options in {
        "intermediate size is 56": {"intermediate_size": 64},
        "vocabulary size is 328": {"vocab_size": 330},
        "number of layers is 2": {"num_hidden_layers": 3},
        "token 3 is": {},
    }.items():
        other = models.save_model(tmp_path / "other", **options)
        models.save_tokenizer(other, markers=[] if options else ["<tool>"])
        assert cause in entrenar.refusal("merge", tiny, other, "-o", "merged")["message"]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"rope_parameters": {"rope_theta": 5e5}}, "theta 10000 in a and theta 500000 in b"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "linear scaling by 2 in b"),
        ({"rms_norm_eps": 0.01}, "norm epsilon is 1e-06 in a and 0.01 in b"),
        ({"hidden_act": "gelu_new"}, "activation function is silu in a"),
    ],
)
def test_settings_that_differ_are_refused_unless_a_base_settles_them(
    entrenar, tiny, setting, cause
):
    shutil.copytree(tiny, "a")
    config = Path(shutil.copytree(tiny, "b"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    stacked = [{"sources": [{"model": name, "layer_range": [0, 1]}]} for name in "ab"]
    for name, base in (("unsettled", None), ("settled", "b")):
        values = {"merge_method": "passthrough", "slices": stacked, "base_model": base}
        Path(f"{name}.yaml").write_text(json.dumps(values))
    for arguments, remedy in {
        "a b": "--base",
        "a b --method slerp": "--base",
        "unsettled.yaml": "base_model",
    }.items():
        message = entrenar.refusal("merge", *arguments.split(), "-o", "merged")["message"]
        assert cause in message
        assert message.endswith(remedy)
    for arguments in ("a b --base b", "a --method ties --base b", "settled.yaml"):
        entrenar.json("merge", *arguments.split(), "-o", "merged", "--overwrite")
        assert json.loads(Path("merged/config.json").read_text()).items() >= setting.items()


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("merge_method: task_arithmetic\nparameters: {weight: 0.6, density: 0.5}", "density"),
        ("merge_method: slerp\nparameters: {t: 0.3, embed_slerp: true}", "embed_slerp"),
        ("merge_method: slerp\nparameters: {t: 0.3}\nname: blend", "name"),
    ],
)
def test_a_key_that_mergekit_ignores_gives_a_warning(entrenar, text, key):
    theirs = with_mergekit(f"{text}\nbase_model: a\nmodels: [{{model: a}}, {{model: b}}]")
    outcome = entrenar("merge", "merge.yaml", "-o", "ours")
    assert f"{key} has no effect" in outcome.err
    assert_same("ours", theirs)


@pytest.mark.usefixtures("here")
def test_a_template_can_be_named(entrenar):
    Path("merge.yaml").write_text(LINEAR + "chat_template: chatml")
    entrenar.json("merge", "merge.yaml", "-o", "merged")
    tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
    assert tokenizer.chat_template != models.CHATML
    text = tokenizer.apply_chat_template([{"role": "user", "content": "red"}], tokenize=False)
    assert text == "<|im_start|>user\nred<|im_end|>\n"


@pytest.mark.slow
@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("method", ["linear", "slerp", "ties", "dare_ties", "model_stock"])
def test_a_weight_that_is_not_finite_leaves_the_old_output(entrenar, method):
    shutil.copytree("a", "damaged")
    damaged = tensors("a")
    damaged["lm_head.weight"][3, 3] = torch.nan
    save_file(damaged, "damaged/model.safetensors")
    entrenar.json("merge", "first", "-o", "merged")
    before = tensors("merged")
    flags = ["--base", "base"] * (method not in ("linear", "slerp"))
    flags += ["--density", 0.1] * method.endswith("ties")
    command = ["merge", "b", "damaged", "--method", method, *flags, "-o", "merged", "--overwrite"]
    assert "lm_head.weight is not finite" in entrenar.refusal(*command, status=1)["message"]
    assert_same("merged", before)
    assert not list(Path().glob(".*partial"))


@pytest.mark.slow
@pytest.mark.usefixtures("entrenar")
@pytest.mark.parametrize(
    "arguments", ["merge M M2 --method ties --base M --density 0.5", "quantize M --type q8_0"]
)
def test_memory_does_not_grow_with_the_model(arguments):
    """The larger one has 96 MiB more weights."""
    peaks = []
    for layers in (2, 2, 26):  # the first fills the kernel cache
        model = Path(str(layers))
        if not model.exists():
            options = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": layers}
            tuned(Path(f"{layers}2"), models.save_model(model, **options), 0)
        words = arguments.replace("M", str(model)).split()
        command = [sys.executable, "-m", "entrenar_cli", *words, "--device", "cpu"]
        peaks.append(measured([*command, "-o", "output", "--overwrite"]).peak_mib)
    assert peaks[2] < peaks[1] + 20


@pytest.mark.usefixtures("here")
def test_an_adapter_keeps_its_own_base_when_changes_are_measured_from_another(entrenar):
    models.save_adapter(Path("on-a"), Path("a").resolve())
    entrenar.json("merge", "on-a", "-o", "folded")
    options = ["b", "--method", "task_arithmetic", "--base", "base", "--dtype", "fp32"]
    for name in ("on-a", "folded"):
        entrenar.json("merge", name, *options, "-o", f"{name}-and-b")
    assert_same("on-a-and-b", "folded-and-b")
    moved = entrenar("merge", "first", "second", "--method", "ties", "--base", "a", "-o", "moved")
    assert "first is applied to a, not to" in moved.err


@pytest.mark.usefixtures("here")
def test_the_tuned_models_template_comes_before_the_bases(entrenar):
    template = models.CHATML.replace("<|im_start|>", "### ")
    Path(shutil.copytree("a", "other"), "chat_template.jinja").write_text(template)
    outcome = entrenar("merge", "other", "b", "--method", "ties", "--base", "base", "-o", "out")
    assert "the chat templates differ" in outcome.err
    assert Path("out/chat_template.jinja").read_text() == template


@pytest.mark.usefixtures("here")
def test_an_empty_slice_gives_the_embeddings(entrenar):
    Path("m.yaml").write_text("""
merge_method: passthrough
slices:
  - sources: [{model: {model: {path: a}}, layer_range: [0, 0]}]
  - sources: [{model: b, layer_range: [0, 4]}]
""")
    entrenar.json("merge", "m.yaml", "-o", "out")
    name = "model.embed_tokens.weight"
    assert_same("out", tensors("b") | {name: tensors("a")[name]})


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("fault", ["signal", "error"])
def test_a_fault_while_replacing_a_folder_leaves_one_whole_model(entrenar, monkeypatch, fault):
    entrenar.json("merge", "a", "--method", "passthrough", "-o", "out")
    files, inode, rename, calls = (
        sorted(Path("out").iterdir()),
        Path("out").stat().st_ino,
        Path.rename,
        [],
    )

    def failing(source, target):
        calls.append(source)
        if len(calls) == len(files) + 1:
            if fault == "error":
                raise OSError("the disk failed")
            signal.raise_signal(signal.SIGINT)
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", failing)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    outcome = entrenar("merge", "b", "--method", "passthrough", "-o", "out", "--overwrite")
    assert outcome.status == {"signal": 130, "error": 1}[fault]
    assert (sorted(Path("out").iterdir()), Path("out").stat().st_ino) == (files, inode)
    assert_same("out", {"signal": "b", "error": "a"}[fault])
