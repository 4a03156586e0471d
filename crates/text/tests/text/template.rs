use chrono::{NaiveDate, NaiveDateTime};
use dacapo_text::{ChatTemplate, Error, Result};
use serde_json::{Value, json};

use crate::{published_templates, read_json};

fn clock() -> NaiveDateTime {
    NaiveDate::from_ymd_opt(2026, 3, 5).unwrap().and_hms_opt(9, 30, 0).unwrap()
}

fn render(source: &str, variables: &Value) -> Result<String> {
    ChatTemplate::new(source)?.with_clock(clock).render(variables.as_object().unwrap())
}

#[test]
#[ignore = "needs the published templates in DACAPO_TEST_TEMPLATES"]
fn published_templates_render_as_in_transformers() {
    let folder = published_templates();
    let conversations = read_json(&folder.join("conversations.json")).remove(0);
    let mut checked = 0;
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().is_none_or(|extension| extension != "jinja") {
            continue;
        }
        let source = std::fs::read_to_string(&path).unwrap();
        for case in read_json(&path.with_extension("jsonl")) {
            let mut variables = conversations[case["conversation"].as_str().unwrap()].clone();
            variables.as_object_mut().unwrap().extend(case["variables"].as_object().unwrap().clone());
            for message in variables["messages"].as_array_mut().unwrap() {
                message.as_object_mut().unwrap().retain(|_, value| !value.is_null());
            }
            let name = format!("{} {}", path.display(), case["conversation"]);
            match render(&source, &variables) {
                Ok(text) => assert_eq!(Some(text.as_str()), case["text"].as_str(), "{name}"),
                Err(Error::Refused(message)) => assert_eq!(message, case["error"], "{name}"),
                Err(error) => assert!(
                    case["error_type"].as_str().is_some_and(|kind| kind != "TemplateError"),
                    "{name}: {error}"
                ),
            }
            checked += 1;
        }
    }
    assert!(checked >= 130, "only {checked} cases were found");
}

#[test]
fn values_print_as_in_python() {
    let variables = json!({"x": {"b": [1, 2.0, 1e-7, null, true], "a": "<é's>\n", "c": {}}});
    for (source, expected) in [
        ("{{ x }}", r#"{'b': [1, 2.0, 1e-07, None, True], 'a': "<é's>\n", 'c': {}}"#),
        ("{{ x | tojson }}", r#"{"b": [1, 2.0, 1e-07, null, true], "a": "<é's>\n", "c": {}}"#),
        ("{{ x.a | tojson(ensure_ascii=true) }}", r#""<\u00e9's>\n""#),
        ("{{ {'b': 1, 'a': 2} | tojson(sort_keys=true, separators=(',', ':')) }}", r#"{"a":2,"b":1}"#),
        ("{{ [x.c, [1]] | tojson(indent=1) }}", "[\n {},\n [\n  1\n ]\n]"),
        ("{{ x.a.strip().upper() }} {{ tools is none }} {{ none is iterable }}", "<É'S> True False"),
        ("{{ strftime_now('%d %b %Y') }}", "05 Mar 2026"),
        ("a\n  {% generation %}\nb {%- endgeneration -%} c", "a\nbc"),
    ] {
        assert_eq!(render(source, &variables).unwrap(), expected, "{source}");
    }
}

#[test]
fn failures_say_why() {
    for (source, expected) in [
        (
            "{% macro f() %}{{ raise_exception('No.') }}{% endmacro %}{{ f() }}",
            "refuses this conversation: No.",
        ),
        ("{% if %}", "syntax error"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{{ '' }}{% endfor %}{% endfor %}", "steps"),
        ("{% set s = 'a' * 999999 %}{% for a in range(99999) %}{{ s }}{% endfor %}", "64 MiB"),
        ("{% set n = namespace() %}{% set n.n = n %}{{ n | tojson }}", "nests too deeply"),
        (&"a".repeat(200_000), "128 KiB"),
        ("{% set a = ['a' * 999999] * 9 %}{{ [[a] * 9] * 9999 }}", "64 MiB"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ] {
        let message = render(source, &json!({})).unwrap_err().to_string();
        assert!(message.contains(expected), "{source}: {message}");
    }
}

#[test]
fn a_template_saved_on_windows_renders_the_same() {
    assert_eq!(render("\u{feff}{% if 1 %}\r\na\r\n{% endif %}\r\nb\r\n", &json!({})).unwrap(), "a\nb");
}

#[test]
fn the_longest_chains_do_not_overflow_the_stack() {
    for source in [
        format!("{{{{ {}1 }}}}", "-".repeat(131_000)),
        format!("{{{{ 1{} }}}}", "|abs".repeat(32_000)),
        format!("{{%if 0%}}{}{{%else%}}1{{%endif%}}", "{%elif 0%}".repeat(13_000)),
    ] {
        assert_eq!(render(&source, &json!({})).unwrap(), "1");
    }
}
