from click.testing import CliRunner

from qiattn.cli import main
from qiattn.geometry import Geometry
from qiattn_hw.verilog import generate


def verilog(*arguments):
    return CliRunner().invoke(main, ["verilog", *map(str, arguments)], catch_exceptions=False)


def test_it_writes_the_core_of_the_size_asked_for(tmp_path):
    path = tmp_path / "new" / "core.v"
    assert verilog("--lanes", 2, "--max-row", 256, "-o", path).exit_code == 0
    assert "module qiattn_core" in path.read_text()
    assert path.read_text() == generate(Geometry(lanes=2, max_row=256))


def test_a_bad_size_leaves_the_file_alone(tmp_path):
    path = tmp_path / "core.v"
    path.write_text("earlier")
    result = verilog("--lanes", 3, "-o", path)
    assert result.exit_code == 1
    assert "lanes" in result.stderr
    assert path.read_text() == "earlier"
