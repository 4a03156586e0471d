"""Draw docs/decode.svg from the table under "Decode" in docs/performance.md."""

from dataclasses import dataclass
from html import escape

from tools.lib.paths import ROOT

DOCS = ROOT / "docs"
WIDTH, TOP, ROW = 760, 84, 30
LEFT, SPAN = 150, 540
OURS, PEER, TRACK, INK = "#1565c0", "#e08a1e", "#e9ecef", "#212529"


@dataclass(frozen=True)
class Model:
    name: str
    ours: int
    peer: int
    limit: int


def read_models() -> list[Model]:
    section = (DOCS / "performance.md").read_text().split("## Decode\n")[1]
    table = section[section.index("| Model") :].split("\n\n")[0]
    rows = ([cell.strip().replace(",", "") for cell in line.split("|")] for line in table.splitlines()[2:])
    return [Model(name, int(ours), int(peer), int(limit)) for _, name, ours, peer, _, limit, _ in rows]


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def bar(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{height:.0f}" fill="{colour}"/>'


def draw(models: list[Model]) -> str:
    height = TOP + ROW * len(models) + 10
    shapes = [
        bar(0, 0, WIDTH, height, "white"),
        text(
            16, 26, "Tokens a second on an H100, as a share of the limit", 'font-size="17" font-weight="bold"'
        ),
    ]
    for x, colour, words in (
        (16, OURS, "dacapo"),
        (106, PEER, "llama.cpp"),
        (212, TRACK, "memory bandwidth limit"),
    ):
        shapes += [bar(x, 44, 14, 14, colour), text(x + 20, 56, words)]
    for index, model in enumerate(sorted(models, key=lambda model: model.limit)):
        y = TOP + ROW * index
        shapes += [text(LEFT - 8, y + 12, model.name, 'text-anchor="end"'), bar(LEFT, y - 4, SPAN, 24, TRACK)]
        shapes.append(text(LEFT + SPAN + 8, y + 12, f"{model.limit:,}"))
        for offset, rate, colour in ((-4, model.ours, OURS), (8, model.peer, PEER)):
            length = SPAN * rate / model.limit
            shapes.append(bar(LEFT, y + offset, length, 12, colour))
            shapes.append(text(LEFT + length + 4, y + offset + 10, f"{rate:,}", 'font-size="11"'))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
    return "\n".join([f'{head} font-family="sans-serif" font-size="13" fill="{INK}">', *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "decode.svg").write_text(draw(read_models()))
