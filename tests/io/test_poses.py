import gzip

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from stiefel.io import read_pose_graph
from stiefel.problems import synchronization

INFORMATION = "1 0 0 0 0 0 1 0 0 0 0 1 0 0 0 4 1 0 2 0 8"
HUGE = 2**63 + 1
SPATIAL = f"""# a comment
VERTEX_SE3:QUAT 5 0 0 0 0 0 0 1
FIX 5

EDGE_SE3:QUAT 5 {HUGE} 1 2 3 0.32 -0.24 0.14 0.91 {INFORMATION}
edge_se3:quat\t{HUGE}\t5 1 2 3 -0.32 0.24 -0.14 0.91 {INFORMATION}  # reversed
EDGE_SE3_PRIOR 5 0
EDGE_SE3:QUAT {HUGE} {HUGE + 1} 0 0 0 0 0 -1 0 {INFORMATION}
"""
PLANAR = "EDGE_SE2 0 10 1 2 0.5 1 0 0 1 0 3\nEDGE_SE2 0 10 1 2 0.7 1 0 0 1 0 1\n"


def saved(folder, text):
    (folder / "poses.g2o").write_text(text)
    return folder / "poses.g2o"


def test_rotations_ids_weights_and_what_is_skipped(tmp_path):
    (file := tmp_path / "poses.g2o.gz").write_bytes(gzip.compress(SPATIAL.encode("utf-8-sig")))
    graph, turn = read_pose_graph(file), Rotation.from_quat([0.32, -0.24, 0.14, 0.91]).as_matrix()
    assert graph.edges.tolist() == [[5, HUGE], [HUGE, 5], [HUGE, HUGE + 1]]
    np.testing.assert_allclose(graph.rotations, [turn, turn.T, np.diag([-1, -1, 1])], atol=1e-15)
    np.testing.assert_allclose(graph.weights, 1.5 / (6 / 7 + 1 / 8))
    assert graph.skipped == {"VERTEX_SE3:QUAT": 1, "FIX": 1, "EDGE_SE3_PRIOR": 1}
    assert graph.lines.tolist() == [5, 6, 8] and "1 EDGE_SE3_PRIOR" in graph.notices[0]
    np.testing.assert_allclose(synchronization(file).solve().rotations[HUGE], turn, atol=1e-9)


@pytest.mark.parametrize(("weighted", "weights"), [(False, [1, 1]), (True, [3, 1])])
def test_repeated_edges_each_count(tmp_path, weighted, weights):
    found = synchronization(saved(tmp_path, SPATIAL + PLANAR), 2, weighted).solve().rotations[10]
    mean = np.angle(np.exp(1j * np.array([0.5, 0.7])) @ weights)
    np.testing.assert_allclose(found[:, 0], [np.cos(mean), np.sin(mean)], atol=1e-9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLANAR + "EDGE_SE2 0 1 1 2 0.5", "line 3.*truncated"),
        (PLANAR + "EDGE_SE2 0 1.5 1 2 0.5 1 0 0 1 0 3", "line 3.*whole numbers as ids"),
        (PLANAR.replace("0.7", "0,7"), "line 2.*decimal point"),
        (PLANAR.replace("0.7", "nan"), "line 2.*finite"),
        (PLANAR.replace(" ", ","), "line 1.*spaces between"),
        (PLANAR + "1 0 0", "line 3.*should begin with a word"),
        (SPATIAL.replace("0 0 -1 0", "0 0 0 0"), "line 8.*length of about 1"),
        (SPATIAL + PLANAR, "set dimension to 2 or 3"),
        ("VERTEX_SE2 0 0 0 0", "has no EDGE_SE2"),
    ],
)
def test_a_bad_line_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"poses.g2o: .*{message}"):
        read_pose_graph(saved(tmp_path, text))


def test_information_matters_only_for_weights(tmp_path):
    file = saved(tmp_path, PLANAR.replace("0 1\n", "0 0\n"))
    assert synchronization(file).solve().certified
    with pytest.raises(ValueError, match="on line 2 is not positive definite"):
        synchronization(file, weighted=True)
