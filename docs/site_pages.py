"""MkDocs hooks that bring in what the manual links to outside its folder."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
LANGUAGES = {".py": "python", ".yaml": "yaml"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    readme = readme.replace("](docs/", "](").replace("[Apache-2.0](LICENSE)", "Apache-2.0")
    files.append(File.generated(config, "index.md", content=readme))
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "CHANGELOG.md", content=changelog))
    for example in (ROOT / "examples").iterdir():
        if example.suffix in LANGUAGES:
            page = f"# {example.name}\n\n```{LANGUAGES[example.suffix]}\n{example.read_text(encoding='utf-8')}```\n"
            files.append(File.generated(config, f"examples/{example.name}.md", content=page))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = markdown.replace("](../README.md", "](index.md")
    return re.sub(r"\]\((?:\.\./)?(examples/[^)]+)\)", r"](\1.md)", markdown)
