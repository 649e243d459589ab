"""The diff changes the least that it can, and `patch` takes it."""

import subprocess
import textwrap

import pytest

from stoker.advisor.proving.diffs import apply_diff
from stoker.advisor.tuning.settings_patch import SettingsPatch
from stoker.tools.errors import StokerError
from stoker.tools.evidence.stacks import Frame
from stoker.tools.job.command import Command

MORE = {"num_workers": 4, "persistent_workers": True}


def stack_of(path, functions=("<module>",)):
    """Lines marked `# 1`, `# 2` and so on are the frames, outermost first."""
    lines = path.read_text().splitlines()
    return tuple(
        next(
            Frame(str(path), n, name, True, s) for n, s in enumerate(lines, 1) if f"# {depth}" in s
        )
        for depth, name in enumerate(functions, 1)
    )


def diff_of(patch, folder):
    return patch.change("", "").diff(folder)


def hand_over(folder, source, settings, functions=("<module>",), words=(), name="train.py"):
    """The file as both `patch` and Stoker leave it, and the instructions."""
    path = folder / name
    path.write_bytes(before := source.encode())
    patch = SettingsPatch(Command(["python", *words], folder), {}, {"num_workers": 0})
    patch.set_on_loader(stack_of(path, functions), settings)
    if diff := diff_of(patch, folder):
        subprocess.run(["patch", "-sp1", "--binary"], input=diff.encode(), cwd=folder, check=True)
        patched = path.read_bytes()
        path.write_bytes(before)
        assert apply_diff(diff, folder) == [name]
        assert path.read_bytes() == patched
    return path.read_bytes().decode(), " ".join(patch.instructions)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("DataLoader(d, 8)  # 1", "DataLoader(d, 8, num_workers=4, persistent_workers=True)  # 1"),
        (
            "x = data.DataLoader(d,num_workers = 0,shuffle = True)  # 1\r\ny = 2\r\n",
            "x = data.DataLoader(d,num_workers = 4,shuffle = True,persistent_workers = True)"
            "  # 1\r\ny = 2\r\n",
        ),
        (
            "\ufeffDataLoader(  # 1\n\td,\n\tshuffle=True,  # é\n)\n",
            "\ufeffDataLoader(  # 1\n\td,\n\tshuffle=True,  # é\n\tnum_workers=4,\n"
            "\tpersistent_workers=True,\n)\n",
        ),
        (
            "DataLoader(d,  # 1\n           num_workers=min(2, os.cpu_count()))\n",
            "DataLoader(d,  # 1\n           num_workers=4,\n           persistent_workers=True)\n",
        ),
        (
            "WORKERS = 0\nfit(DataLoader(Set(a), num_workers=WORKERS))  # 1\n",
            "WORKERS = 4\nfit(DataLoader(Set(a), num_workers=WORKERS, persistent_workers=True))"
            "  # 1\n",
        ),
        (
            "N = 0\nDataLoader(d, num_workers=N)  # 1\nDataLoader(v, num_workers=N)\n",
            "N = 0\nDataLoader(d, num_workers=4, persistent_workers=True)  # 1\n"
            "DataLoader(v, num_workers=N)\n",
        ),
        (
            "DataLoader(d, 8, True, None, None, 1)  # 1\n",
            "DataLoader(d, 8, True, None, None, 4, persistent_workers=True)  # 1\n",
        ),
    ],
)
def test_the_file_keeps_its_formatting(before, after, tmp_path):
    assert hand_over(tmp_path, before, MORE, name="my train.py") == (after, "")


def test_going_to_no_workers_removes_what_would_raise(tmp_path):
    before = "DataLoader(d, num_workers=2, prefetch_factor=4, persistent_workers=True)  # 1\n"

    after, _ = hand_over(tmp_path, before, {"num_workers": 0, "persistent_workers": False})

    assert after == "DataLoader(d, num_workers=0)  # 1\n"


@pytest.mark.parametrize(
    ("call", "changed"), [("make(d, 0)", "make(d, 4)"), ("make(d)", "make(d, workers=4)")]
)
def test_a_helper_that_builds_several_loaders_is_changed_where_it_is_called(
    call, changed, tmp_path
):
    helper = "def make(d, workers=0):\n    return DataLoader(d, num_workers=workers{})  # 2\n"

    after, _ = hand_over(tmp_path, f"{helper.format('')}{call}  # 1\n", MORE, ("<module>", "make"))

    guard = ", persistent_workers=workers > 0"
    assert after == f"{helper.format(guard)}{changed}  # 1\n"


@pytest.mark.parametrize(
    ("preamble", "value", "words", "instruction"),
    [
        ("p.add_argument('-j', '--workers', type=int)", "args.workers", [], "Pass --workers 4"),
        ("p.add_argument('--jobs', dest='n')\ncount = args.n", "count", [], "Pass --jobs 4"),
        ("", "os.environ['WORKERS']", [], "Set WORKERS=4 in the job's environment"),
        ("", "cfg.data.workers", ["data.workers=0"], "Pass data.workers=4"),
        ("", "self.size", [], "where `self.size` (train.py:2) gets its value"),
    ],
)
def test_a_value_from_outside_is_named_and_the_patched_file_still_runs_without_it(
    preamble, value, words, instruction, tmp_path
):
    source = f"{preamble}\nDataLoader(d, num_workers={value}{{}})  # 1\n"

    after, said = hand_over(tmp_path, source.format(""), MORE, words=words)

    assert instruction in said
    assert after == source.format(f", persistent_workers={value} > 0")


def test_no_argument_is_added_beside_keywords_that_may_hold_it(tmp_path):
    source = "DataLoader(d, **options)  # 1\n"

    after, said = hand_over(tmp_path, source, {"num_workers": 4})

    assert after == source
    assert "num_workers to 4" in said


def test_a_loader_that_a_framework_builds_is_set_through_the_framework(tmp_path):
    path = tmp_path / "train.py"
    path.write_text("trainer.train()  # 1\n")
    patch = SettingsPatch(Command(["python"], tmp_path), {}, {})
    inner = Frame("/env/site-packages/transformers/trainer.py", 1, "_get_dataloader")

    patch.set_on_loader((*stack_of(path), inner), {"num_workers": 4})

    assert diff_of(patch, tmp_path) is None
    assert "TrainingArguments dataloader_num_workers=4" in patch.instructions[0]


def test_threads_are_set_where_the_job_sets_them_or_else_before_the_loader(tmp_path):
    path = tmp_path / "train.py"
    source = """\
        import torch.nn
        torch.set_num_threads(8)  # 2
        def main():
            d = Set()

            # Shuffled.
            for batch in DataLoader(d):  # 1
                pass
    """
    path.write_text(textwrap.dedent(source))
    built_at, set_at = stack_of(path, ("main", "<module>"))
    added = []
    for frame in (set_at, None):
        patch = SettingsPatch(Command(["python"], tmp_path), {}, {})
        patch.set_threads(1, frame, (built_at,))
        added += [line for line in diff_of(patch, tmp_path).splitlines()[2:] if line[0] == "+"]

    assert added == ["+torch.set_num_threads(1)  # 2", "+    torch.set_num_threads(1)"]


def test_a_file_that_changed_since_the_tuning_is_left_alone(tmp_path):
    path = tmp_path / "train.py"
    path.write_text("DataLoader(d)  # 1\n")
    patch = SettingsPatch(Command(["python"], tmp_path), {}, {})
    patch.set_on_loader(stack_of(path), MORE)
    change = patch.change("", "")
    path.write_text("DataLoader(other)\n")

    with pytest.raises(
        StokerError, match=r"Nothing was applied.*other lines than the patch expects"
    ):
        apply_diff(change.diff(tmp_path), tmp_path)
    assert path.read_text() == "DataLoader(other)\n"


def test_a_computed_count_is_not_taken_for_one_of_its_flags(tmp_path):
    source = (
        "p.add_argument('--gpus')\nDataLoader(d, num_workers=0 if a.x else 8 // a.gpus{})  # 1\n"
    )

    after, said = hand_over(tmp_path, source.format(""), {"num_workers": 4, "prefetch_factor": 8})

    assert "--gpus" not in said
    assert after == source.format(", prefetch_factor=8 if (0 if a.x else 8 // a.gpus) else None")


def test_a_data_module_is_changed_where_it_is_made(tmp_path):
    source = """\
        class Data:
            def __init__(self, workers):
                self.workers = workers
            def train_dataloader(self):
                return DataLoader(d, num_workers=self.workers)  # 2
        trainer.fit(model, Data({}))  # 1
    """
    source, frames = textwrap.dedent(source), ("<module>", "train_dataloader")

    assert hand_over(tmp_path, source.format(0), {"num_workers": 4}, frames) == (
        source.format(4),
        "",
    )


def change_for(folder, files, words=(), functions=("<module>",), below=()):
    """Returns each changed file's added lines, the command, and the settings left to inject."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    command = Command(["python", *words], folder)
    patch = SettingsPatch(command, {}, {"num_workers": 0})
    patch.set_on_loader((*stack_of(folder / "train.py", functions), *below), {"num_workers": 3})
    change = patch.change("", "")
    added = [line[1:] for line in (change.diff(folder) or "").splitlines() if line[0] == "+"]
    return [line.strip() for line in added], change.command(command).shown, change.settings


FACTORY = """\
    def make(data, num_workers=1, kind=DataLoader):
        options = {}
        return kind(data, **options)  # 2
    parser.add_argument("-j", "--workers")
    make(data, num_workers=args.workers)  # 1
"""


@pytest.mark.parametrize(
    "options",
    [
        "dict(num_workers=num_workers)",
        "{'num_workers': num_workers}",
        "{}; options['num_workers'] = num_workers",
    ],
)
def test_a_flag_is_found_through_a_factory_and_its_keywords(options, tmp_path):
    files = {"train.py": FACTORY.format(options)}

    found = change_for(tmp_path, files, ["--workers", "0"], ("<module>", "make"))

    assert found == ([], ["python", "--workers", "3"], {})


@pytest.mark.parametrize(
    ("name", "text", "changed"),
    [
        ("a.yaml", "val:\n  workers: 0\ndata:\n  workers: 0  # few\n", "workers: 3  # few"),
        ("a.json", '{"data": {"workers": 0, "batch": 0}}', '{"data": {"workers": 3, "batch": 0}}'),
        ("conf/a.toml", "[test]\nworkers = 0\n[data]\nworkers=0\n", "workers=3"),
    ],
)
def test_a_value_from_a_config_file_is_changed_in_that_file(name, text, changed, tmp_path):
    files = {"train.py": "DataLoader(d, num_workers=cfg['data']['workers'])  # 1\n", name: text}

    assert change_for(tmp_path, files) == ([f"++ b/{name}", changed], ["python"], {})


def test_the_dictionary_that_has_the_key_is_followed_and_a_library_gets_no_new_key(tmp_path):
    source = """\
        parser.add_argument("-j", "--workers")
        common = dict(pin_memory=False)
        training = dict(num_workers=args.workers)
        create_loader(data, **common, **training)  # 1
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    patch = SettingsPatch(Command(["python"], tmp_path), {}, {"num_workers": 0})
    inner = Frame("/env/site-packages/timm/data/loader.py", 1, "create_loader")

    patch.set_on_loader((*stack_of(tmp_path / "train.py"), inner), MORE)

    change = patch.change("", "")
    assert (change.files, change.words) == ({}, ("--workers", "4"))
    assert change.settings == {"persistent_workers": True}


HYDRA = """\
    class Data(LightningDataModule):
        def __init__(self, num_workers=4):
            self.save_hyperparameters()
        def train_dataloader(self):
            return DataLoader(d, num_workers=self.hparams.num_workers)  # 2
    @hydra.main()
    def main(config):
        trainer.fit(model, Data(**config.data))  # 1
"""


@pytest.mark.parametrize("given", [[], ["data.num_workers=0"]])
def test_hydra_gets_an_override_where_no_one_file_has_the_value(given, tmp_path):
    groups = dict.fromkeys(["conf/data/a.yaml", "conf/data/b.yaml"], "num_workers: 0\n")

    found = change_for(tmp_path, {"train.py": HYDRA, **groups}, given, ("main", "train_dataloader"))

    assert found == ([], ["python", "data.num_workers=3"], {})


@pytest.mark.parametrize(
    ("library", "source", "added", "words"),
    [
        (
            "transformers/trainer.py",
            "args = TrainingArguments('out')",
            "args = TrainingArguments('out', dataloader_num_workers=3)",
            [],
        ),
        ("transformers/trainer.py", "HfArgumentParser(A)", None, ["--dataloader_num_workers", "3"]),
        ("ultralytics/data/build.py", "yolo.train(workers=0)", "yolo.train(workers=3)", []),
    ],
)
def test_a_framework_gets_its_own_option(library, source, added, words, tmp_path):
    inner = Frame(f"/env/site-packages/{library}", 1, "build")

    found = change_for(tmp_path, {"train.py": f"{source}\nfit()  # 1\n"}, below=[inner])

    assert found == (["++ b/train.py", added] if added else [], ["python", *words], {})


def test_a_subclass_that_passes_its_arguments_on_is_changed_where_it_is_used(tmp_path):
    source = """\
        class KeptLoader(DataLoader):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)  # 2
        KeptLoader(d, num_workers=0)  # 1
    """

    added, *_ = change_for(tmp_path, {"train.py": source}, functions=("<module>", "__init__"))

    assert added[1:] == ["KeptLoader(d, num_workers=3)  # 1"]


def test_only_what_cannot_be_placed_is_set_from_outside(tmp_path):
    files = {"train.py": "DataLoader(d, num_workers=pick())  # 1\n"}

    assert change_for(tmp_path, files) == ([], ["python"], {"num_workers": 3})


@pytest.mark.parametrize(
    ("head", "is_changed"), [('"format": 1, "command": "run",', False), ("", True)]
)
def test_a_report_beside_the_job_is_not_taken_for_its_config(head, is_changed, tmp_path):
    source = "def make(options):\n    DataLoader(d, num_workers=options['num_workers'])  # 1\n"

    files = {"train.py": source, "a.json": f'{{{head}\n"num_workers": 0}}'}

    added, _, left = change_for(tmp_path, files)

    assert (bool(added), bool(left)) == (is_changed, not is_changed)


def test_no_config_is_guessed_for_a_script_outside_the_working_folder(tmp_path):
    script, folder = tmp_path / "train.py", tmp_path / "work"
    script.write_text("DataLoader(d, num_workers=0)  # 1\n")
    folder.mkdir()
    (folder / "other.yaml").write_text("num_workers: 0\n")
    patch = SettingsPatch(Command(["python", str(script)], folder), {}, {"num_workers": 0})

    patch.set_on_loader(stack_of(script), {"num_workers": 3})

    assert diff_of(patch, folder) is None
    assert "train.py:1" in patch.instructions[0]
