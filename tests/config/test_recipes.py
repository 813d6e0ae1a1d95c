import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metacog.cli import main
from metacog.config import files, trees
from metacog.config.overrides import read_config
from metacog.config.resolved import Recipe


def resolve_recipe(recipe="agl_low", overrides=None):
    return Recipe(read_config(recipe, overrides or {}))


def list_cells(recipe):
    return [(cell.labels, cell.settings) for cell in recipe.cells], list_published(recipe)


def list_published(recipe):
    published = recipe.header.published
    return [published.get_values(cell.labels, cell.settings) if published else {} for cell in recipe.cells]


def print_and_resolve(recipe, directory):
    (directory / "printed.yaml").write_text(files.dump_yaml(recipe.to_tree()), encoding="utf-8")
    return resolve_recipe(directory / "printed.yaml")


def list_values(recipe, key):
    return [trees.get_value(cell.settings, key) for cell in recipe.cells]


@pytest.mark.parametrize("name", files.list_shipped_recipes())
def test_a_shipped_recipe_gives_the_same_cells_once_printed(tmp_path, name):
    recipe = resolve_recipe(f"recipes/{name}.yaml")
    printed = print_and_resolve(recipe, tmp_path)
    assert list_cells(printed) == list_cells(recipe)
    assert printed.to_tree() == recipe.to_tree()


def test_print_config_prints_the_resolved_recipe(capsys):
    assert main(["run", "nback", "--print_config", "--model.length=12"]) == 0
    assert capsys.readouterr().out == files.dump_yaml(resolve_recipe("nback", {"model.length": 12}).to_tree())


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["agl_low", "table2"]),
    st.fixed_dictionaries(
        {},
        optional={
            "model.setting": st.integers(1, 6),
            "model.wager.dropout": st.floats(0, 0.9),
            "description": st.text("aé′1e.:#&*{[|>~%-'\""),
            "sweep.model.cascade.ticks": st.lists(st.integers(1, 99), min_size=1, max_size=2, unique=True),
            "sweep.model.cascade": st.just({"rest": {"start": "rest"}, "plain": "Cascade"}),
        },
    ),
)
def test_any_resolved_recipe_gives_the_same_cells(tmp_path_factory, name, overrides):
    recipe = resolve_recipe(name, overrides)
    assert list_cells(print_and_resolve(recipe, tmp_path_factory.mktemp("recipe"))) == list_cells(recipe)


def test_table2_has_18_cells_with_their_published_values():
    recipe = resolve_recipe("table2")
    published = dict(zip((tuple(cell.labels.values()) for cell in recipe.cells), list_published(recipe), strict=True))
    assert len(published) == 18
    assert published["agl_low", 1] == {"accuracy": 0.54, "wager_accuracy": 0.14}
    assert published["blindsight", 5] == {"accuracy": 0.96, "wager_accuracy": 0.87}
    assert list_values(recipe, "model.pretrain_epochs")[6:] == [30] * 12


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("agl_low", {"model.epochs": 5}),
        ("agl_low", {"model.store": "EpisodicStore"}),
        ("agl_low", {"model.init_from": "runs/earlier"}),
        ("nback", {"model.cascade": "Cascade"}),
        ("table2", {"model.store": "EpisodicStore", "model.setting": 3}),
    ],
)
def test_another_model_has_no_published_values(tmp_path, name, overrides):
    recipe = resolve_recipe(name, overrides)
    assert not any(list_published(recipe))
    assert not any(list_published(print_and_resolve(recipe, tmp_path)))


def test_a_user_class_has_published_values_only_from_a_recipe_that_names_it(working_directory, write_user_module):
    path = write_user_module("class Mine(SecondOrderWager): pass") + ".Mine"
    recipe = resolve_recipe("agl_low", {"sweep.model.wager": ["SecondOrderWager", path]})
    assert list_published(recipe) == [{"accuracy": 0.62, "wager_accuracy": 0.82}, {}]
    assert list_cells(print_and_resolve(recipe, working_directory)) == list_cells(recipe)
    own = {"model.wager": path, "published": {"source": "Lab", "values": [{"accuracy": 0.7}]}}
    assert list_published(resolve_recipe("agl_low", own)) == [{"accuracy": 0.7}]


def test_published_values_follow_a_recipe_that_swaps_one_shipped_class_for_another():
    assert list_published(resolve_recipe("sarl_paper")) == [{"return": 6.79}]


def test_a_null_swept_value_stays_null_when_the_slots_arguments_are_set(tmp_path):
    axis = {"sweep.model.wager": [None, "SecondOrderWager"], "model.n": 2}
    for arguments in ({"model.wager.dropout": 0.2}, {"sweep.model.wager.dropout": [0.2]}):
        recipe = resolve_recipe("nback", axis | arguments)
        assert [wager and wager["dropout"] for wager in list_values(recipe, "model.wager")] == [None, 0.2]
        assert list_cells(print_and_resolve(recipe, tmp_path)) == list_cells(recipe)
    ablations = resolve_recipe("self_model_ablations", {"model.forgetting.k": 2, "sweep.model": ["full", "no decay"]})
    assert [value and value["k"] for value in list_values(ablations, "model.forgetting")] == [2, None]


def test_a_null_cascade_of_the_wager_is_honoured():
    assert resolve_recipe("agl_low", {"model.wager.cascade": None}).cells[0].model.build().wager.cascade is None


def test_a_default_wager_that_omits_its_cascade_has_one_under_setting_6(working_directory, write_user_module):
    module = write_user_module("""
        class Mine(metacog.tasks.ArtificialGrammar):
            def __init__(self, wager=SecondOrderWager, **options):
                super().__init__(wager=wager, **options)
    """)
    (working_directory / "mine.yaml").write_text(f"model: {module}.Mine")
    recipe = print_and_resolve(resolve_recipe("mine.yaml"), working_directory)
    assert recipe.cells[0].model.build().wager.cascade.ticks == 50
    assert list_values(resolve_recipe("mine.yaml", {"model.wager.cascade": None}), "model.wager.cascade") == [None]


def test_the_recipe_of_a_format_1_run_is_migrated(working_directory):
    text = "extends: agl_low\nmodel: {setting: 6, wager: {cascade: null}}"
    (working_directory / "recipe.yaml").write_text(text)
    (working_directory / "run.json").write_text('{"format": 1}')
    assert list_values(resolve_recipe("recipe.yaml"), "model.wager.cascade.ticks") == [50]


def test_a_slot_takes_its_class_and_its_arguments_in_any_order():
    overrides = {"model.target.rate": 0.5, "model.target": "RewardAboveAverage", "model": {"setting": 3}}
    for items in (overrides.items(), reversed(overrides.items())):
        (target,) = list_values(resolve_recipe("sarl", dict(items)), "model.target")
        assert target == {"class_path": "metacog.components.RewardAboveAverage", "rate": 0.5}


def test_merge_keys_and_aliases_are_expanded(working_directory):
    text = "extends: agl_low\nsweep:\n  model:\n    a: &a {epochs: &n 5, hidden: *n}\n    b: {<<: *a, hidden: 7}\n"
    (working_directory / "mine.yaml").write_text(text)
    recipe = resolve_recipe("mine.yaml")
    assert list_values(recipe, "model.epochs") + list_values(recipe, "model.hidden") == [5, 5, 5, 7]


def test_a_recipe_that_includes_itself_in_its_sweep_is_read_once(working_directory):
    (working_directory / "mine.yaml").write_text("extends: agl_low\nsweep: {model: {a: {extends: mine.yaml}}}\n")
    assert list_values(resolve_recipe("mine.yaml"), "model.epochs") == [3]


def test_an_override_reaches_every_swept_value():
    overrides = {"model.setting": 3, "model.wager.dropout": 0.2, "sweep.model": ["agl_low", "blindsight"]}
    recipe = resolve_recipe("table2", overrides)
    assert [cell.labels for cell in recipe.cells] == [
        {"model": name, "model.setting": 3} for name in overrides["sweep.model"]
    ]
    assert list_values(recipe, "model.wager.dropout") == [0.2, 0.2]


def test_swapping_a_class_keeps_the_other_arguments_and_its_own_defaults(working_directory, write_user_module):
    module = write_user_module("""
        class Mine(SecondOrderWager):
            def __init__(self, *args, gain=2.0, **kwargs):
                kwargs.setdefault("detach", True)
                super().__init__(*args, **kwargs)
                self.gain = gain
    """)
    swept = resolve_recipe("agl_low", {"sweep": {"model.wager": ["SecondOrderWager", f"{module}.Mine"]}})
    printed = print_and_resolve(swept, working_directory)
    for recipe in (swept, printed, resolve_recipe("agl_low", {"model.wager": f"{module}.Mine"})):
        wager = recipe.cells[-1].model.build().wager
        assert (wager.gain, wager.units, wager.detach, wager.cascade.ticks, wager.features) == (2, 1, True, 50, 48)


def test_changing_one_argument_keeps_the_rest_of_a_tasks_default_component():
    (cascade,) = list_values(resolve_recipe("sarl", {"model.cascade.start": "rest"}), "model.cascade")
    assert (cascade["start"], cascade["ticks"]) == ("rest", 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_line_ends_and_number_formats_are_accepted(working_directory, encoding):
    text = (
        "extends: agl_low\r\nseeds: 5e2\r\nmodel:\r\n  init_args:\r\n    epochs: 1_000\r\n    learning_rate: 7e-5\r\n"
    )
    (working_directory / "mine.yaml").write_bytes(text.encode(encoding))
    recipe = resolve_recipe("mine.yaml")
    assert len(recipe.header.seeds) == 500
    assert list_values(recipe, "model.epochs") + list_values(recipe, "model.learning_rate") == [1000, 7e-5]


BAD_OPTIONS = {
    "agl_lwo": "Did you mean agl_low?",
    "agl_low --sedes 3": "Did you mean seeds?",
    "agl_low --setting 3": "Did you mean model.setting?",
    "agl_low --outptu x": "Did you mean --output?",
    "agl_low --seeds": "--seeds: needs a value",
    "agl_low --seeds 2 --seeds 3": "--seeds: is given twice",
    "agl_low --seeds 0": "seeds: 0 is not valid",
    "agl_low --seeds 2.5": "seeds: 2.5 is not valid",
    "agl_low --seeds true": "seeds: True is not valid",
    "agl_low --workers 0": "workers: 0 is not valid",
    "agl_low --model.setting 7": "model.setting: 7 is not valid: it should be less than or equal to 6",
    "agl_low --model.setings 3": "model.setings: ArtificialGrammar has no such argument. Did you mean setting?",
    "agl_low --model.learning_rate .nan": "model.learning_rate: nan is not valid",
    "agl_low --model.wager.dropuot 0.2": "Did you mean dropout?",
    "agl_low --model.wager.features 3": "model.wager.features: is supplied by the task",
    "agl_low --model.wager Cascade": "model.wager: Cascade is not a subclass of SecondOrderWager",
    "agl_low --model.wager os.system": "os.system is not a subclass",
    "agl_low --model.wager nowhere.Mine": "model.wager: cannot import nowhere",
    "agl_low --model.cascade metacog.components.Cascad": "Did you mean metacog.components.Cascade?",
    "agl_low --model.cascade null": "model.cascade: needs a Cascade",
    "agl_low --model Blindsight": "model.pretrain_epochs: Blindsight has no such argument",
    "agl_low --model.shortest 9": "model.shortest: 9 is more than longest",
    "agl_low --model.hidden 16000 --model.test_strings 100000": "needs at least",
    "agl_low --trainer.max_steps 3": "trainer.max_steps",
    "agl_low --model.epochs 5 --model.init_args.epochs 9": "model.epochs: is given twice",
    "agl_low --model.wager Cascade --model.wager.class_path Cascade": "model.wager.class_path: is given twice",
    "nback --model.wager null --model.wager.dropout 0.2": "model.wager: is given twice",
    "nback --model.wager null --sweep.model.wager.dropout [0,0.2]": "model.wager: is null, but model.wager.dropout",
    "agl_low --sweep.model.setting [1] --sweep.model.init_args.setting [2]": "model.setting is given twice",
    "agl_low --sweep.model.setting [1,2] --model.init_args.setting 3": "model.setting: is both set and swept",
    "agl_low --model.dict_kwargs 3": "model.dict_kwargs: 3 is not valid",
    "agl_low --model.dict_kwargs.epochs 3": "epochs is an argument of ArtificialGrammar",
    "agl_low --trainer false": "trainer: must be a mapping",
    "agl_low --trainer.precision bf16": "'bf16-mixed'",
    "agl_low --trainer.accelerator cpu --trainer.precision 16-mixed": "trainer.precision: 16-mixed needs a GPU",
    "agl_low --sweep [1]": "sweep: must map keys",
    "agl_low --sweep.seeds [1,2]": "seeds cannot be swept",
    "agl_low --sweep.model.setting 3": "needs a list",
    "agl_low --sweep.model.setting [1,1]": "twice",
    "agl_low --sweep.model.setting [1,9]": "model.setting: 9 is not valid",
    "agl_low --sweep.model.setting [1,2] --model.setting 3": "both set and swept",
    "table2 --seeds 100000": "too many",
    "sarl --model.env brekout": "Did you mean breakout?",
    "sarl --model.env Pendulum-v1": "DQN needs discrete ones",
    "sarl --model.replay 1e11 --model.frames 1e11": "Make model.replay smaller",
    "sarl --model.target StrongStimulus": "needs 'strong'",
    "marl --model.env games.Recall --cohort 2": "one seed at a time",
}


def nest_aliases(template):
    """A document in which each of 12 levels repeats the previous one 8 times."""
    levels = (f"k{level}: &k{level} {template.format(','.join([f'*k{level - 1}'] * 8))}" for level in range(1, 13))
    return "\n".join(["k0: &k0 {x: 0}", *levels])


BAD_FILES = {
    "extends: agl_low\nseeds: 1\nseeds: 2\n": 'line 3: found duplicate key "seeds"',
    "extends: agl_low\nmodel:\n\tsetting: 3\n": "line 3",
    "extends: agl_low\nmodle: {}\n": "Did you mean model?",
    "extends:\xa0agl_low\nseeds: 2\n": "no-break space",
    "extends: mine.yaml\n": "extends itself",
    "seeds: 3\n": "model.class_path: is missing",
    "": "must be a mapping",
    "model: !!python/object/apply:os.getcwd []\n": "line 1",
    "#" * 300_000: "larger than a recipe may be",
    nest_aliases("[{}]"): "may hold 100,000 values",
    nest_aliases("{{<<: [{}]}}"): "may hold 100,000 values",
    "model: &loop [*loop]": "may hold 100,000 values",
    f"cost: &text {'x' * 10_000}\nmodel: [{'*text, ' * 500}]": "4,000,000 characters",
    "model: {<<: {n: 1}, epochs: 2, epochs: 3}": 'duplicate key "epochs"',
    "seeds: !!bool perhaps": "mine.yaml is not YAML",
    "model.epochs: 5\nmodel: {epochs: 9}": "model.epochs: is given twice, as 5 and as 9",
    "model.epochs: 5\nmodel: {init_args: {epochs: 9}}": "model.epochs: is given twice",
    "model: {epochs: 5, init_args: {epochs: 9}}": "model.epochs: is given twice",
    "extends: agl_low\npublished: {source: A, values: [{model.seting: 1, accuracy: 1}]}": "model.seting is not a",
}


BAD_PUBLISHED = {
    "MAPS": "published: must hold `source` and `values`",
    "{values: [{accuracy: 1}]}": "published.source: must be a string",
    "{source: A}": "published.values: must be a list",
    "{source: A, values: [0.5]}": "published.values: must be a list",
    "{source: A, values: [], note: B}": "published.note: unknown key",
    "{source: A, values: [{model.setting: 9, accuracy: high}]}": "accuracy, 'high', is not a number",
    "{source: A, values: [{accuracy: true}]}": "accuracy, True, is not a number",
    "{source: A, values: [{accuracy: .nan}]}": "accuracy, nan, is not a number",
    "{source: A, values: [{model: {setting: 1}, accuracy: 1}]}": "the condition model must be one value",
}


def assert_refused(working_directory, capsys, arguments, cause):
    assert main(["run", *arguments]) == 2
    printed = capsys.readouterr()
    assert cause in printed.err
    assert len(printed.err.splitlines()) <= 2
    assert not printed.out
    assert not (working_directory / "runs").exists()


@pytest.mark.parametrize(("line", "cause"), BAD_OPTIONS.items())
def test_a_bad_option_gets_a_short_error(working_directory, capsys, line, cause):
    assert_refused(working_directory, capsys, line.split(), cause)


@pytest.mark.parametrize(("text", "cause"), BAD_FILES.items(), ids=BAD_FILES.values())
def test_a_bad_file_gets_a_short_error(working_directory, capsys, text, cause):
    (working_directory / "mine.yaml").write_text(text, encoding="utf-8")
    assert_refused(working_directory, capsys, ["mine.yaml"], cause)


@pytest.mark.parametrize(("published", "cause"), BAD_PUBLISHED.items())
def test_malformed_published_is_refused_in_a_recipe_and_in_a_swept_base(working_directory, capsys, published, cause):
    (working_directory / "base.yaml").write_text(f"model: ArtificialGrammar\npublished: {published}")
    (working_directory / "mine.yaml").write_text("sweep: {model: {first: {extends: base.yaml}}}")
    assert_refused(working_directory, capsys, ["base.yaml"], cause)
    assert_refused(working_directory, capsys, ["mine.yaml"], cause)


def test_an_argument_that_the_new_class_cannot_take_is_refused_by_name(working_directory, capsys, write_user_module):
    module = write_user_module("""
        class Fixed(SecondOrderWager):
            def __init__(self, features, units=1, cascade=None):
                super().__init__(features, units=units, cascade=cascade)
    """)
    assert_refused(
        working_directory, capsys, ["agl_low", "--model.wager", f"{module}.Fixed"], "model.wager.dropout: Fixed has no"
    )
