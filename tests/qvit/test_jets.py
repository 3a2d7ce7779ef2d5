import tracemalloc

import h5py
import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from qiattn import InputError
from qiattn.qvit import JetClassifier
from qiattn.qvit.jets import Jets
from qiattn.qvit.readers import PIXEL, from_constituents, read_jets
from qiattn.qvit.training import Checkpoint
from running import invoke


def constituents(count):
    """Label 1 is neutral and label 0 is charged, which only the images show."""
    rng = np.random.default_rng(0)
    labels, shape = np.arange(count) % 2, (count, 30)
    kinds = np.broadcast_to(np.where(labels, 22, 211)[:, None], shape)
    columns = rng.uniform(5, 50, shape), rng.normal(1, 0.03, shape), rng.normal(0, 0.03, shape)
    return np.stack([*columns, kinds], -1), labels


def columns(count):
    particles, labels = constituents(count)
    images, features = from_constituents(particles)
    return {"X_jets": images, "pt": features[:, 0], "m0": features[:, 1], "y": labels}


def write_hdf5(path, table):
    with h5py.File(path, "w") as file:
        for name, values in table.items():
            values = np.moveaxis(values, 1, -1) if values.ndim == 4 else values
            file.create_dataset(name, data=values, compression="lzf")
    return path


def write_parquet(path, table, row_group_size=1):
    def nested(values):
        array = pa.array(values.ravel())
        for size in values.shape[:0:-1]:
            array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, np.int32), array)
        return array

    parquet.write_table(pa.table({k: nested(v) for k, v in table.items()}), path, row_group_size)
    return path


def test_particles_land_in_their_channels_around_the_jets_axis():
    turn = 2 * np.pi
    particles = [[100, 1, turn - 2 * PIXEL, 22], [100, 1, 2 * PIXEL, -211], [0, 0, 0, 0]]
    particles += [[3, 1 + PIXEL, 0, 11], [3, 1 - PIXEL, 0, 13], [2, 1, 0, 130]]
    images, features = from_constituents(np.array([particles]))
    lit = {tuple(at): images[0][tuple(at)] for at in np.argwhere(images[0]).tolist()}
    tracks = {(0, 62, 64): 100, (0, 63, 62): 3, (0, 61, 62): 3}
    assert lit == tracks | {(1, 62, 60): 100, (1, 63, 62): 3, (2, 62, 64): 100, (2, 62, 62): 2}
    _, features = from_constituents(np.array([[[100, 0.5, 0.1, 22], [100, 0.5, -0.1, 22]]]))
    assert features[0] == pytest.approx([200 * np.cos(0.1), 200 * np.sin(0.1)])


def test_every_layout_gives_the_same_jets(tmp_path):
    table, (particles, labels) = columns(40), constituents(40)
    np.savez(tmp_path / "a.npz", X=particles, y=labels)
    renamed = {"X": table["X_jets"], "PT": table["pt"][:, None], "m0": table["m0"], "y": labels}
    paths = [write_hdf5(tmp_path / "a.h5", table), write_hdf5(tmp_path / "b.HDF5", renamed)]
    paths += [write_parquet(tmp_path / f"{n}.parquet", table, n) for n in (1, 25)]
    order = np.random.default_rng(0).permutation(40)
    for path in [*paths, tmp_path / "a.npz"]:
        jets = Jets(read_jets(path))
        images, features = jets.inputs(order)
        np.testing.assert_array_equal(images, table["X_jets"][order])
        np.testing.assert_allclose(features[:, 0], table["pt"][order], rtol=1e-6)
        assert jets.labels.tolist() == labels.tolist()


@pytest.mark.parametrize(("write", "name"), [(write_hdf5, "a.h5"), (write_parquet, "a.parquet")])
def test_memory_does_not_hold_the_images(tmp_path, write, name):
    path, held = write(tmp_path / name, columns(400)), []

    def watched():
        for chunk in read_jets(path):
            held.append(tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes())
            yield chunk

    tracemalloc.start()
    try:
        Jets(watched())
    finally:
        tracemalloc.stop()
    assert max(held[6:]) < max(held[:6]) + 1e6  # 32 more images would be 6 MB


@pytest.mark.parametrize(("write", "name"), [(write_hdf5, "a.h5"), (write_parquet, "a.parquet")])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"m0": None}, "has no m0, only"),
        ({"X_jets": np.zeros((4, 5, 5, 5))}, "its channels cannot be told"),
        ({"y": np.array([0, 1, 2, 1])}, "labels must be 0 or 1, not 2"),
        ({"pt": np.full(4, np.nan)}, "NaN or infinite pT"),
        ({"pt": np.ones((4, 2))}, r"pt is \(4, 2\)"),
    ],
)
def test_a_bad_file_is_named(tmp_path, write, name, changes, message):
    table = {key: values for key, values in (columns(4) | changes).items() if values is not None}
    with pytest.raises(InputError, match=message):
        Jets(read_jets(write(tmp_path / name, table)))


def test_a_split_is_whole_and_keeps_the_labels_balanced(tmp_path):
    jets = Jets(read_jets(write_hdf5(tmp_path / "a.h5", columns(40))))
    split = jets.split(0)
    assert sorted(np.concatenate(split)) == list(range(40))
    assert [(len(part), jets.labels[part].mean()) for part in split] == [(28, 0.5), *[(6, 0.5)] * 2]
    assert split.test.tolist() != jets.split(1).test.tolist()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qvit")
    for name, values in zip("xy", constituents(400), strict=True):
        np.save(folder / name, values)
    data = [folder / "x.npy", "--labels", folder / "y.npy"]
    found = invoke(
        "qvit",
        "train",
        *data,
        "--seeds=2",
        "--epochs=6",
        "--heads=2",
        "-o",
        folder / "run",
        "--json",
    )
    return folder / "run", data, found


def test_both_models_learn_from_the_images(trained):
    folder, _, found = trained
    (table,) = (section["table"] for section in found["sections"])
    assert [(row["model"], row["seeds"]) for row in table] == [
        (name, 2) for name in ("quantum", "classical", "summed pT")
    ]
    assert max(sample["summed_pt_auc"] for sample in found["samples"]) < 0.7
    assert min(sample["test_auc"] for sample in found["samples"]) > 0.95
    assert (folder / "figure-1.png").exists()


def test_a_checkpoint_scores_the_same_and_runs_through_the_rtl(trained):
    folder, data, found = trained
    marking = ["--order=fixed", "--oracle=relative", "--threshold=1", "--shots=100", "--json"]
    exact = invoke("qvit", "eval", folder / "quantum-0.pt", *data, "--json")
    assert (exact["jets"], exact["auc"]["softmax"]) == pytest.approx(
        (60, found["samples"][0]["test_auc"])
    )
    model, rtl = (
        invoke("qvit", "eval", folder / "quantum-0.pt", *data, *marking, f"--backend={name}")
        for name in ("model", "rtl")
    )
    assert model["auc"] == rtl["auc"]
    assert rtl["rows"] == 60 * 2 * 26


def test_it_says_when_nothing_was_marked(trained):
    arguments = ["qvit", "eval", trained[0] / "quantum-0.pt", *trained[1]]
    assert "Nothing was marked" in invoke(*arguments)
    assert "100.0% of attention rows" in invoke(*arguments, "--order=fixed", "--oracle=relative")


@pytest.mark.parametrize("image", [(3, 32, 32), (1, 300, 251), None])
def test_other_images_and_constituents_without_ids_train(tmp_path, image):
    particles, labels = constituents(240)
    particles[labels == 1, :, 1:3] *= 0.01  # with no ids, only its width tells a jet's label
    data = tmp_path / "jets.npz"
    np.savez(data, X=particles[..., :3], y=labels)
    if image:
        images = np.zeros((240, *image), np.float32)
        images[labels == 1, -1, -1, -1] = images[labels == 0, -1, 16, 16] = 1
        data = write_hdf5(tmp_path / "jets.h5", columns(240) | {"X_jets": images})
    options = ["--seeds=1", "--epochs=8", "--learning-rate=0.004", "--batch=8", "--json"]
    found = invoke("qvit", "train", data, *options, "-o", tmp_path / "run")
    scored = invoke("qvit", "eval", tmp_path / "run/quantum-0.pt", data, "--json")
    assert scored["auc"]["softmax"] == found["samples"][0]["test_auc"] > 0.9
    assert Checkpoint.load(tmp_path / "run/quantum-0.pt").model.architecture.image == (
        image or (1, 125, 125)
    )


def test_a_trained_circuit_is_exported(trained):
    folder = trained[0]
    program = invoke(
        "qvit", "qasm", folder / "quantum-1.pt", "--load=1,0,-2,3", "--unload=0 1 0 0", "--head=1"
    )
    assert (program.count("ry("), program.count("measure")) == (2 * (3 + 6 + 3), 1)
    assert "no circuit" in invoke("qvit", "qasm", folder / "classical-0.pt", "--load=1,2", code=1)
    assert "not a checkpoint" in invoke("qvit", "qasm", folder / "run.json", "--load=1,2", code=1)


def test_version_1_names_and_shapes_stay(tmp_path):
    Checkpoint(JetClassifier(), 3, "abc").save(tmp_path / "a.pt")
    stored = torch.load(tmp_path / "a.pt")
    assert (stored["format"], stored["version"]) == ("qiattn-qvit", 1)
    assert stored["state"]["blocks.0.attend.1.pyramid.angles"].shape == (1, 28)
    del stored["architecture"]["image"]  # the first release did not store it
    torch.save(stored, tmp_path / "a.pt")
    assert Checkpoint.load(tmp_path / "a.pt")[1:] == (3, "abc")
    torch.save(stored | {"version": 2}, tmp_path / "a.pt")
    with pytest.raises(InputError, match="qiattn-qvit 2"):
        Checkpoint.load(tmp_path / "a.pt")
