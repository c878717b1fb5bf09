"""The ASF and AMC reader."""

import numpy as np
import pytest

import pyro_sde as sde

ASF = """:units
  length 0.0254
  angle deg
:root
  order TX TY TZ RX RY RZ
  axis XYZ
  position 0 0 0
  orientation 0 0 0
:bonedata
  begin
    name arm
    direction 1 0 0
    length 2
    axis 0 90 0 XYZ
    dof rx
    limits (-180 180)
  end
:hierarchy
  begin
    root arm
  end
"""
AMC = """:DEGREES
1
root 1 2 3 0 0 0
arm 0
2
root 0 0 0 0 0 0
arm 90
4
root 0 0 0 90 0 90
arm 0
"""


def read(tmp_path, asf=ASF, amc=AMC):
    (tmp_path / "a.asf").write_text(asf)
    (tmp_path / "a.amc").write_text(amc)
    return sde.read_mocap(tmp_path / "a.asf", [tmp_path / "a.amc"], rate=2)


@pytest.mark.parametrize(
    "change", [str, str.upper, lambda x: "\ufeff# note\n" + x.replace("\n", "\r\n\n")]
)
def test_an_arm_worked_out_on_paper(tmp_path, change):
    data = read(tmp_path, change(ASF), change(AMC))
    assert (data.times.tolist(), data.channels[3]) == ([[0, 0.5, 1, 1.5]], "arm.x")
    expected = [[3, 2, 3], [0, -2, 0], [np.nan] * 3, [0, 2, 0]]
    np.testing.assert_allclose(data.values[0, :, 3:], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("asf", "amc", "message"),
    [
        (ASF[:150], AMC, "not a whole ASF"),
        (ASF.replace("root arm", "root arm\n arm arm"), AMC, "place of 'arm'"),
        (AMC, AMC, "not a whole ASF"),
        (ASF, AMC[:-6], "frame 4 lacks 'arm'"),
        (ASF, "", "cut short"),
        (ASF, AMC.replace("arm 90", "leg 90"), "line 7"),
        (ASF, AMC.replace("arm 90", "arm 9,0"), "line 7"),
        (ASF, AMC.replace("\n4\n", "\n2\n"), "line 8"),
    ],
)
def test_broken_files(tmp_path, asf, amc, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, asf, amc)


def test_cmu_files(shared_data):
    folder = shared_data / "cmu_parser_samples"
    expected, skeleton = np.load(folder / "expected.npz"), sde.Skeleton(folder / "02.asf")
    assert (skeleton.joints, skeleton.parents) == tuple(
        tuple(expected[x]) for x in ("joint_names", "parents")
    )
    data = sde.read_mocap(folder / "02.asf", sorted(folder.glob("*.amc")))
    for i, trial in enumerate(data.ids):
        np.testing.assert_allclose(data[i].values[0], expected[f"x_{trial}"], 0, 1e-5)
