"""Most results come from the saved files, so that few fits are compiled here."""

import datetime
import io
import json
import os
import struct
import zipfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close
from saved.make import FOLDER, FRAME, answers, fields

import jaxreg as jr
from jaxreg.core.tree import Node, static
from jaxreg.saving import archive, versions
from jaxreg.saving.classes import NAMES

FILES = sorted(FOLDER.parent.glob("format-*/*.jaxreg"))
X, N = FRAME[["a", "b"]].to_numpy(), len(FRAME)


def stored(name):
    return jr.load(FOLDER / f"{name}.jaxreg")


def saved(result):
    jr.save(result, file := io.BytesIO())
    return file.getvalue()


def reloaded(result, context=None):
    return jr.load(io.BytesIO(saved(result)), context)


def edited(name, member, change):
    with zipfile.ZipFile(FOLDER / f"{name}.jaxreg") as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for own in old.namelist():
            new.writestr(own, change(old.read(own)) if own == member else old.read(own))
    return io.BytesIO(file.getvalue())


def replaced(name, old, new):
    return edited(name, "result.json", lambda text: text.replace(old.encode(), new.encode()))


def assert_same(loaded, result):
    (leaves, structure), (expected, own_structure) = map(jax.tree.flatten, (loaded, result))
    assert structure == own_structure
    for leaf, own in zip(leaves, expected):
        assert type(leaf) is type(own)
        np.testing.assert_array_equal(leaf, own, strict=True)


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_file_of_any_format_gives_the_answers_that_it_gave(file):
    result, expected = jr.load(file), json.loads(file.with_name("answers.json").read_text())[file.stem]
    for name, values in answers(result).items():
        close(values, expected[name], 1e-10 if values.dtype == np.float64 else 1e-5)
    assert "(...)" not in repr(result)
    assert not hasattr(result, "to_frame") or len(result.to_frame())
    assert saved(reloaded(result)) == saved(result)


def test_the_fields_of_the_format_are_unchanged():
    pinned, actual = json.loads((FOLDER / "fields.json").read_text()), fields()
    assert {name: actual.get(name) for name in pinned} == pinned, (
        "Saved files hold these classes with the earlier fields. Raise VERSION and add a migration in "
        "jaxreg/saving/versions.py, then run tests/saved/make.py."
    )
    assert set(actual) == set(pinned), f"Add the new class to {FOLDER / 'fields.json'}; the version stays the same."


def test_every_public_class_can_be_saved():
    public = {getattr(module, name) for module in (jr, jr.families, jr.penalties, jr.basis) for name in module.__all__}
    nodes = {cls for cls in public if isinstance(cls, type) and issubclass(cls, Node)}
    not_in_results = {jr.Model, jr.Fit, jr.families.Family, jr.penalties.Penalty, jr.basis.Basis, jr.Folds, jr.Survival}
    assert nodes - set(NAMES) == not_in_results, "Add the new class to jaxreg/saving/classes.py."


def test_an_earlier_format_is_migrated(monkeypatch):
    def renamed(contents):
        own = contents.document["result"]["fields"]
        own["kkt"] = own.pop("residual")
        return contents

    expected, version = stored("minimum"), versions.VERSION
    monkeypatch.setattr(versions, "VERSION", version + 1)
    monkeypatch.setitem(versions.MIGRATIONS, version, renamed)
    assert_same(jr.load(replaced("minimum", '"kkt"', '"residual"')), expected)


def test_rows_are_left_out_and_the_rest_is_the_same():
    model = jr.OLS(clusters=np.arange(N) % 5)
    fit, cv = jr.fit(model, X, FRAME.y), stored("cv")
    cv = cv._with(predictions=np.ones((4, N)), fold_loss=np.ones((N, 4)))
    for result in (fit, cv, model, stored("tuned")._with(model=model, fit=fit)):
        assert N in {size for leaf in jax.tree.leaves(result) for size in np.shape(leaf)}
        assert not any(
            N in array.shape and array.size for array in archive.read(io.BytesIO(saved(result))).arrays.values()
        )
    assert repr(reloaded(cv)) == repr(cv) and stored("cv").fold_loss.shape == (3, 4)
    assert_same(reloaded(fit), fit._with(leverage=None, given=jr.OLS()))
    np.testing.assert_array_equal(reloaded(fit).predict(X), fit.predict(X))


def test_a_smoother_stores_nothing_of_a_row_of_weight_0():
    weights = np.arange(N) > 0
    one, other = (
        jr.fit(jr.Loess(), np.where(weights, FRAME.a, value), np.where(weights, FRAME.y, value), weights=weights)
        for value in (-7.0, 0.5)
    )
    assert saved(one) == saved(other)


def test_jax_arrays_come_back_unless_that_would_round_them():
    single = jax.device_put(stored("float32_targets"))
    assert_same(reloaded(single), single)
    with jax.enable_x64(True):
        double = jax.device_put(stored("pcr"))
        assert_same(reloaded(double), double)
    assert_same(reloaded(double).coef, stored("pcr").coef)


def test_labels_keep_their_types():
    fit, day = stored("pcr"), datetime.date(2024, 2, 29)
    for labels in (("a", "é"), (False, True), (1, 2**60), (2.0, np.inf), (day, datetime.datetime(2024, 3, 1, 12))):
        metadata = fit.metadata._replace(classes=labels, strata=labels)
        assert repr(reloaded(fit._with(metadata=metadata)).metadata) == repr(metadata)


def test_models_keep_their_settings():
    for model in (
        jr.Lasso(0.1, lower=[0, -np.inf], penalty_factor={"a": 0.0}, family=jr.families.Tweedie(1.5)),
        jr.GroupLasso(groups=["u", "v"], family=jr.families.Cox(ties="breslow")),
        jr.Penalized(1, penalty=jr.penalties.Group(2.0, [0, 1])),
        jr.Stepwise(2, include=[1], direction="both"),
    ):
        assert_same(reloaded(model), model)


class Linked(jr.families.Family):
    scale: float
    link: object = static(default=None)


class Weighted(NamedTuple):
    weights: np.ndarray
    value = prox = print


class Plain:
    value = prox = print


@jax.tree_util.register_pytree_node_class
class Registered(Plain):
    def __init__(self, size):
        self.size = size

    def tree_flatten(self):
        return [self.size], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def test_the_context_supplies_a_users_own_objects():
    model = jr.Penalized(0.1, penalty=Weighted(np.arange(2.0)), family=Linked(2.0, jnp.exp))
    context = {"Weighted": Weighted, "Linked": Linked(5.0), "exp": jnp.exp}
    assert_same(reloaded(model, context), model)
    for name in context:
        with pytest.raises(ValueError, match=f"your own '{name}'"):
            reloaded(model, {other: value for other, value in context.items() if other != name})
    with pytest.raises(ValueError, match="fields"):
        reloaded(model, context | {"Linked": Weighted})
    assert type(reloaded(jr.Penalized(penalty=Plain()), {"Plain": Plain}).penalty.own) is Plain
    assert reloaded(jr.Penalized(penalty=Registered(3.0)), {"Registered": Registered(0.0)}).penalty.size == 3
    with pytest.raises(ValueError, match="instance"):
        reloaded(jr.Penalized(penalty=Registered(3.0)), {"Registered": Registered})
    with pytest.raises(ValueError, match="rename"):
        saved(jr.GLM(Linked(1.0, (lambda x: x, lambda x: -x))))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": ', '"version": 99', "upgrade"),
        ('"jaxreg"', '"other"', "not written by"),
        ('"class": "OLSFit"', '"class": "collections.Counter"', "does not know"),
        ('"r2":', '"__class__":', "fields"),
        ('"0.npy"', '"absent.npy"', "damaged"),
        ('"float64"', '"object"', "damaged"),
        ("log(b)", "log(print(b))", "stored formula"),
    ],
)
def test_an_edited_document_is_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        jr.load(replaced("ols", old, new))


def test_sizes_and_types_in_headers_are_not_trusted():
    for old, new in ((b"(3,), }" + b" " * 12, b"(3000000000000,), }"), (b"(3,)", b"(2,)"), (b"'<f8'", b"'|O' ")):
        with pytest.raises(ValueError, match="damaged"):
            jr.load(edited("minimum", "0.npy", lambda data, old=old, new=new: data.replace(old, new)))
    data = bytearray(saved(stored("minimum")))
    struct.pack_into("<I", data, data.index(b"PK\x01\x02") + 24, 2**31)  # the first member's size in the directory
    with pytest.raises(ValueError, match="damaged"):
        jr.load(io.BytesIO(data))


def test_a_cut_or_a_changed_byte_is_refused_or_harmless():
    data = saved(stored("minimum"))
    for position in range(len(data)):
        with pytest.raises(ValueError, match="damaged"):
            jr.load(io.BytesIO(data[:position]))
        try:
            loaded = jr.load(io.BytesIO(data[:position] + bytes([data[position] ^ 0xFF]) + data[position + 1 :]))
        except ValueError:
            continue
        assert saved(loaded) == data


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("no space left")

    file, usual = tmp_path / "fit", tmp_path / "usual"
    jr.save(stored("ols"), str(file))
    usual.touch()
    assert file.stat().st_mode == usual.stat().st_mode
    file.chmod(0o600)
    jr.save(stored("pcr"), file)
    assert file.stat().st_mode & 0o777 == 0o600
    with pytest.raises(TypeError, match="save takes"):
        jr.save({"fit": stored("ols")}, file)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        jr.save(stored("ols"), file)
    assert file.read_bytes() == saved(stored("pcr")) and set(tmp_path.iterdir()) == {file, usual}
