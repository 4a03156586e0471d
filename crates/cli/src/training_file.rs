//! Telling what kind of training data a file holds, so that no structured file is learned as prose.

use std::path::Path;

use anyhow::{Result, bail};
use dacapo::TrainingData;
use serde_json::Value;

const TABLE_EXTENSIONS: [&str; 3] = ["csv", "tsv", "psv"];
const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];
/// Two of these in a row make it a header.
const COLUMNS: &str = "id text prompt completion instruction input output question answer response context \
                       system user assistant role content messages conversations label chosen rejected source target";
/// The rows that are looked at, and those among them that may be a title above a table.
const SAMPLE_ROWS: usize = 50;
const TITLE_ROWS: usize = 4;

pub fn classify<'a>(path: &Path, text: &'a str) -> Result<TrainingData<'a>> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let start = text.trim_start();
    let first_line = start.lines().next().and_then(|line| serde_json::from_str::<Value>(line).ok());
    let follows = |opener: char, next: &[char]| {
        start.strip_prefix(opener).is_some_and(|rest| rest.trim_start().starts_with(next))
    };
    let is_json = || serde_json::from_str::<Value>(start).is_ok();
    let kind = match extension.as_str() {
        _ if first_line.as_ref().is_some_and(Value::is_object) => return Ok(TrainingData::Lines(text)),
        _ if (follows('[', &['{', '[', '"']) || follows('{', &['"'])) && is_json() => "one JSON value",
        "jsonl" | "ndjson" | "json" => return Ok(TrainingData::Lines(text)),
        _ if follows('{', &['"']) && extension != "txt" => return Ok(TrainingData::Lines(text)),
        _ if follows('[', &['{']) => "lists in JSON",
        // The first line that is not whole JSON is then reported with its number.
        _ if has_records(start) => return Ok(TrainingData::Lines(text)),
        "yaml" | "yml" => "YAML",
        _ if ["- messages:", "- role:", "messages:\n"].iter().any(|key| start.starts_with(key)) => "YAML",
        _ if extension == "xml" || start.starts_with("<?xml") => "XML",
        _ if TABLE_EXTENSIONS.contains(&extension.as_str()) => "a table",
        _ if DELIMITERS.iter().any(|&delimiter| is_table(start, delimiter)) => "a table",
        _ => return Ok(TrainingData::Text(text)),
    };
    bail!(
        "{} holds {kind}, which is neither prose nor JSON Lines; write each example on a line of its own, as \
         {{\"messages\": [...]}}, or as {{\"text\": \"...\"}} to learn a text as it is",
        path.display()
    )
}

/// Whether the text is examples in damaged JSON Lines: indented, cut, in Python's quotes, or under a title.
fn has_records(text: &str) -> bool {
    let opens_record = |text: &str| {
        let key = text.strip_prefix('{').and_then(|rest| rest.trim_start().strip_prefix(['"', '\'']));
        key.and_then(|key| key.split(['"', '\'']).next()).is_some_and(is_column)
    };
    let rows: Vec<_> = text.lines().map(str::trim).filter(|row| !row.is_empty()).take(SAMPLE_ROWS).collect();
    opens_record(text) || 2 * rows.iter().filter(|row| opens_record(row)).count() >= rows.len().max(1)
}

fn is_column(field: &str) -> bool {
    COLUMNS.split_whitespace().any(|name| field.trim_matches([' ', '"']).eq_ignore_ascii_case(name))
}

/// Whether the first rows have a header with usual names, or nearly all have the same columns.
fn is_table(text: &str, delimiter: char) -> bool {
    let rows: Vec<Vec<&str>> = outside_quotes(text, '\n')
        .filter(|row| !row.trim_matches([delimiter, ' ']).is_empty())
        .take(SAMPLE_ROWS)
        .map(|row| outside_quotes(row.trim_start(), delimiter).collect())
        .collect();
    // In prose, a space or the end of the line follows a comma.
    let is_dense = |row: &[&str]| row[1..].iter().any(|field| field.starts_with(|c: char| c != ' '));
    (0..rows.len().min(TITLE_ROWS)).any(|title_rows| {
        let (header, rows) = (&rows[title_rows], &rows[title_rows..]);
        let alike = rows.iter().filter(|row| row.len() == header.len() && is_dense(row)).count();
        header.iter().filter(|field| is_column(field)).count() >= 2
            || alike >= 2 + title_rows && 10 * alike >= 9 * rows.len()
    })
}

fn outside_quotes(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    text.split(move |c| {
        is_quoted ^= c == '"';
        c == separator && !is_quoted
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(name: &str, text: &str) -> String {
        match classify(Path::new(name), text) {
            Ok(TrainingData::Text(_)) => "prose".into(),
            Ok(_) => "lines".into(),
            Err(error) => {
                error.to_string().split(" holds ").nth(1).unwrap().split(',').next().unwrap().into()
            }
        }
    }

    #[test]
    fn structured_files_are_never_prose() {
        for (name, text, expected) in [
            ("a.CSV", "One column\nonly", "a table"),
            ("a.txt", "Prompt, Completion\nWhy?, So.", "a table"),
            ("a", "My data\n\nq;a\n\"Why; or\nhow?\";So, then.\nWho?;He.", "a table"),
            ("-", "Why?\tSo.\nWho?\tHe.", "a table"),
            ("a.json", "[\n {\"messages\": []}\n]", "one JSON value"),
            ("a.txt", "{\n \"messages\": []\n}", "one JSON value"),
            ("a.txt", "[{\"role\": \"user\"}]\n[{\"role\": \"user\"}]", "lists in JSON"),
            ("a.yaml", "a: b", "YAML"),
            ("a.txt", "<?xml version=\"1.0\"?>", "XML"),
            ("a.txt", "\n{\"text\": \"A\"}\n{\"text\": \"B\"}", "lines"),
            ("a.jsonl", "broken", "lines"),
            ("a.txt", "{\n \"messages\": []\n}\n{\n \"messages\": []\n}", "lines"),
            ("a.txt", "# My data\n{\"text\": \"A\"}\n{\"text\": \"B\"}", "lines"),
            ("a.txt", "{\"text\": \"A\"},\n{\"text\": \"B\"}", "lines"),
            ("a.txt", "{'messages': []}\n{'messages': []}", "lines"),
        ] {
            assert_eq!(kind(name, text), expected, "{name}: {text}");
        }
    }

    #[test]
    fn prose_with_commas_tabs_and_brackets_is_prose() {
        for text in [
            "Row, row,\nyour boat, gently,\ndown, down,",
            "\tOne paragraph.\n\tAnother one.",
            "[1] A note; and more.\n[2] Another; and more.",
            "It cost 1,000 marks.\nThen he left.\nHe had 2,000 more.",
            "Write this:\n{\"text\": \"A\"}\nThen train.",
            "| a | b |\n| c | d |",
            "",
        ] {
            assert_eq!(kind("a.txt", text), "prose", "{text}");
        }
    }
}
