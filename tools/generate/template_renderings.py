"""Write testdata/templates/NAME.jsonl: what transformers makes of each template and conversation there.

Needs transformers.
"""

import json
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from tools.lib.paths import TESTDATA

FOLDER = TESTDATA / "templates"
VARIABLES = {"bos_token": "<bos>"}


def outcome(template: str, conversation: dict[str, Any]) -> dict[str, str]:
    options = {key: value for key, value in conversation.items() if key != "messages"}
    try:
        texts, _ = render_jinja_template(
            [conversation["messages"]], chat_template=template, **options, **VARIABLES
        )
    except TemplateError as error:
        return {"error": str(error)}
    return {"text": texts[0]}


def main() -> None:
    conversations = json.loads((FOLDER / "conversations.json").read_text(encoding="utf-8"))
    for path in FOLDER.glob("*.jinja"):
        template = path.read_text(encoding="utf-8")
        cases = [
            {"conversation": name, "variables": VARIABLES, **outcome(template, conversation)}
            for name, conversation in conversations.items()
        ]
        path.with_suffix(".jsonl").write_text(
            "".join(json.dumps(case) + "\n" for case in cases), encoding="utf-8"
        )


if __name__ == "__main__":
    main()
