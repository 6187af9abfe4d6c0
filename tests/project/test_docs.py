import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
def test_the_python_examples_run(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "h3-demo").mkdir()
    (tmp_path / "h3-demo" / "model").symlink_to(model_folder)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)
    exec("\n".join(examples), {})
    assert (tmp_path / "kettle.mp4").stat().st_size > 1000


@pytest.mark.slow
def test_the_recipes_run(cli, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "h3-demo").mkdir()
    (tmp_path / "h3-demo" / "model").symlink_to(trained)
    page = (ROOT / "docs" / "recipes.md").read_text()
    page = re.sub(r"(-W|-H|width =|height =) 96", r"\1 32", page)  # ``meaning/`` judges such clips at their own size
    shutil.copy(ROOT / "docs" / "recipes" / "mask.png", tmp_path)
    (tmp_path / "shots.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    for command in map(shlex.split, re.findall(r"^h3q (.*)", page, re.MULTILINE)):
        status, _, err = cli(*command, *(["--steps", 1] if command[0] == "generate" else []))
        assert status == 0, err
    assert all((tmp_path / name).exists() for name in re.findall(r" -o (\w+\.mp4)", page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor
