"""Opening what XLA and JAX really dump, from Python and from the command line."""

import gzip
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from support import executed, names, python, shown

import jaxloupe as jl
from jaxloupe.cli import main
from jaxloupe.stages.saved.file import MAX_BYTES

SCRIPT = """
import jax, jax.numpy as jnp, numpy as np
def encode(x):
    with jax.named_scope("encoder"):
        return jnp.tanh(x @ x)
def loss(params):
    y = encode(params["w"])
    return jax.lax.scan(lambda c, _: (jnp.sin(c) * y, None), y, length=3)[0].sum()
jax.jit(jax.grad(loss))({"w": np.ones((4, 4), np.float32)})["w"].block_until_ready()
"""


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump")
    (folder / "model.py").write_text(SCRIPT)
    kinds = "--xla_dump_hlo_as_text --xla_dump_hlo_as_proto --xla_dump_hlo_as_dot --xla_dump_hlo_snapshots"
    python("import model", folder, XLA_FLAGS=f"--xla_dump_to={folder} {kinds}", JAX_DUMP_IR_TO=str(folder))
    return lambda pattern: next(folder.glob(pattern))


MODULES = ["*before_optimizations.txt", "*after_optimizations.txt", "*after*.hlo.pb", "*snapshot*.pb", "*.mlir"]


@pytest.mark.parametrize("pattern", MODULES)
def test_a_dump_keeps_its_lines_scopes_and_passes(dump, pattern):
    program = jl.load_hlo(dump(pattern))
    (origin,) = {origin for node, origin in executed(program, None) if node.op == "tanh"}
    assert str(origin.line) == "model.py:5"
    assert names(program, "input", None) == ["params['w']"]
    text = "\n".join(shown(program.draw(max_nodes=12).source))
    assert "encode" in text
    assert "backward" in text
    assert "tanh" in "\n".join(shown(program.draw(focus="encoder").source))


def test_text_and_proto_are_the_same_module(dump):
    from_text, from_proto = jl.load_hlo(dump(MODULES[1])), jl.load_hlo(dump(MODULES[2]))

    def operations(program, stage):
        found = (pair for pair in executed(program, stage) if pair[0].op != "get-tuple-element")  # Text abridges these.
        return sorted((node.op, node.type_texts, node.attributes, str(origin.line)) for node, origin in found)

    assert operations(from_text, None) == operations(from_proto, "optimized")
    assert re.search(r"tanh\(.*// model.py:5", from_text.text(source=True))


def test_a_saved_module_has_only_its_own_stage(dump):
    program = jl.load_hlo(dump("*.mlir"))
    assert "stablehlo.tanh" in program.text()
    assert program.text("hlo").startswith("HloModule")
    with pytest.raises(ValueError, match="holds only the 'stablehlo' stage"):
        program.text("jaxpr")
    with pytest.raises(jl.JaxloupeError, match="lowered already"):
        program.for_platform("tpu")


def test_the_explorer_of_a_saved_module_quotes_no_local_file(dump, tmp_path):
    page = jl.load_hlo(dump(MODULES[0])).draw().save(tmp_path / "module.html").read_text()
    assert "model.py:5" in page
    assert "jnp.tanh" not in page


RESAVED = {
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "blank lines and a comment": lambda text: f"\n\n// saved\n{text}\n\n".encode(),
    "utf-32": lambda text: text.encode("utf-32"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("how", RESAVED)
@pytest.mark.parametrize("pattern", [MODULES[1], "*.mlir"])
def test_encodings_make_no_difference(dump, tmp_path, pattern, how):
    path = tmp_path / "module"
    path.write_bytes(RESAVED[how](dump(pattern).read_text()))
    assert jl.load_hlo(path).graph().to_dot() == jl.load_hlo(dump(pattern)).graph().to_dot()


def test_our_own_listings_load(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    x = jax.device_put(jnp.ones((8, 300)), jax.NamedSharding(mesh, jax.P("data")))
    table = jnp.arange(300.0)
    program = jl.trace(lambda x: jnp.tanh(x * table).sum(), x)
    for stage in ("stablehlo", "hlo", "optimized"):
        (tmp_path / stage).write_text(program.text(stage))
        assert "tanh" in jl.load_hlo(tmp_path / stage).graph().to_dot()


def test_a_module_from_before_call_stacks(tmp_path):
    (tmp_path / "old.txt").write_text("""HloModule old
ENTRY main {
  p = f32[] parameter(0)
  ROOT t = f32[] tanh(p), metadata={op_name="jit(f)/tanh" source_file="/a/net.py" source_line=7}
}""")
    assert "// net.py:7" in jl.load_hlo(tmp_path / "old.txt").text(source=True)


@pytest.mark.parametrize("suffix", [".svg", ".html"])
def test_dot_text_is_drawn_as_it_is(dump, tmp_path, suffix):
    output = tmp_path / f"out{suffix}"
    assert main(["draw", str(dump("*after_optimizations.dot")), "-o", str(output)]) == 0
    assert "tanh" in output.read_text()


def cut_before_entry(dump):
    return dump(MODULES[0]).read_text().partition("ENTRY")[0].encode()


BAD = {
    "empty": (lambda dump: b"", "empty"),
    "only a mark": (lambda dump: b"\xef\xbb\xbf\r\n", "empty"),
    "cut text": (lambda dump: dump(MODULES[1]).read_bytes()[:-60], "truncated"),
    "cut between computations": (cut_before_entry, "no ENTRY"),
    "cut proto": (lambda dump: dump(MODULES[2]).read_bytes()[:2000], "truncated"),
    "cut stablehlo": (lambda dump: dump("*.mlir").read_bytes()[:2000], "truncated"),
    "cut dot": (lambda dump: b"digraph { a -> b", "truncated"),
    "cut gzip": (lambda dump: gzip.compress(dump(MODULES[1]).read_bytes())[:200], "truncated"),
    "bad dot": (lambda dump: b"digraph { a -> -> }", "syntax error"),
    "other dump": (lambda dump: dump("*buffer-assignment.txt").read_bytes(), "not a saved module"),
    "image": (lambda dump: b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not a saved module"),
    "weights": (lambda dump: b"\x93NUMPY" + bytes(4000), "binary data"),
    "jaxpr": (lambda dump: jl.dump_jaxpr(jnp.sin, 1.0).encode(), "Jaxpr"),
    "aborts XLA": (lambda dump: b"HloModule m\nENTRY e {\n ROOT p = f32[] parameter(1)\n}", "is invalid"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_gets_one_line_and_leaves_the_output(dump, tmp_path, capfd, case):
    content, cause = BAD[case]
    (tmp_path / "in").write_bytes(content(dump))
    (tmp_path / "out.svg").write_text("before")
    assert main(["draw", str(tmp_path / "in"), "-o", str(tmp_path / "out.svg")]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line
    assert (tmp_path / "out.svg").read_text() == "before"


def test_missing_files_folders_and_huge_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such file"):
        jl.load_hlo(tmp_path / "absent")
    with pytest.raises(jl.JaxloupeError, match="is a folder"):
        jl.load_hlo(tmp_path)
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(jl.JaxloupeError, match="limit is 1 GiB"):
        jl.load_hlo(tmp_path / "huge")


def test_the_command_does_not_overwrite_its_input(tmp_path, capsys):
    path = tmp_path / "graph.gv"
    path.write_bytes(b"digraph { a }\r\n")
    assert main(["draw", str(path), "-o", str(path)]) == 1
    assert "the file being drawn" in capsys.readouterr().err


def test_the_module_runs_as_a_command(dump, tmp_path):
    command = [sys.executable, "-m", "jaxloupe", "draw", dump(MODULES[1]), "-o", "out.png", "--color", "dtype"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b""), done.stderr.decode()
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
