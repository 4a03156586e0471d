import json
import re
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>'
MARKDOWN = f"""# Title
**bold** and `<b>code</b>`, [safe](https://example.com), [unsafe](javascript:void(0))

1. one
   - inner
2. two

```html
<i>x</i>
```

| a | b |
|---|---|
| 1 | 2 |

{MARKUP}"""

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def add_fields(page, **fields):
    """Adds to the page's requests, to steer what the real model says."""

    def forward(route):
        route.continue_(post_data=json.dumps({**route.request.post_data_json, **fields}))

    page.route("**/v1/chat/completions", forward)


def test_a_conversation_has_a_system_prompt_a_history_and_a_speed(page, server):
    page.goto(server.url)
    expect(page.locator("#model")).to_have_text("smol")
    page.get_by_text("Settings").click()
    page.get_by_label("System prompt").fill("Answer in one sentence.")
    say(page, "What is the capital of France?")
    expect(page.locator(".speed")).to_have_text(re.compile(r"\d+ tokens, [\d.]+ tokens/s"))
    expect(page.locator(".content")).to_contain_text("Paris")

    with page.expect_request("**/v1/chat/completions") as sent:
        say(page, "And of Italy?")
    assert [turn["role"] for turn in sent.value.post_data_json["messages"]] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    expect(page.locator(".content").last).to_contain_text("Rome")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)


def test_an_answer_streams_until_stop_ends_the_servers_work(page, server):
    add_fields(page, ignore_eos=True)
    page.goto(server.url)
    say(page, "Tell a long story.")
    expect(page.locator(".content")).to_contain_text(re.compile(r"\w+ \w+ \w+"))
    assert server.metric("requests_processing") == 1
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".speed")).to_have_text("Stopped")
    time.sleep(1)
    assert server.metric("requests_processing") == 0


def test_markdown_is_rendered_and_nobodys_text_becomes_markup(page, server):
    add_fields(page, grammar=f"root ::= {json.dumps(MARKDOWN)}")
    page.goto(server.url)
    say(page, MARKUP)
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    answer = page.locator(".content")
    for selector, text in {
        "h2": "Title",
        "strong": "bold",
        "p > code": "<b>code</b>",
        "a": "safe",
        "ol ul li": "inner",
        "pre": "<i>x</i>",
        "td:last-child": "2",
    }.items():
        expect(answer.locator(selector)).to_have_text(text)
    expect(answer).to_contain_text(MARKUP)
    expect(page.locator(".user")).to_have_text(MARKUP)
    assert page.locator("main :is(img, script, b, i)").count() == 0 and page.title() == "dacapo"


def test_a_missing_key_is_reported_and_the_question_is_kept(page, guarded):
    page.goto(guarded.url)
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("secret")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    expect(page.locator(".user")).to_have_text("Hello")
