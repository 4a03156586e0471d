//! Rows of results as CSV or SQL. Arrays are left out, and the first row brings the heading.

use std::io::{Result, Write};

use serde_json::{Map, Value};

pub type Row = Map<String, Value>;

pub fn write_csv(out: &mut impl Write, row: &Row, first: bool) -> Result<()> {
    if first {
        writeln!(out, "{}", joined(row, ",", |key, _| key.into()))?;
    }
    writeln!(out, "{}", joined(row, ",", |_, value| csv_cell(value)))
}

pub fn write_sql(out: &mut impl Write, table: &str, row: &Row, first: bool) -> Result<()> {
    if first {
        let columns = joined(row, ", ", |key, value| format!("{key} {}", sql_type(value)));
        writeln!(out, "CREATE TABLE IF NOT EXISTS {table} ({columns});")?;
    }
    let cells = joined(row, ", ", |_, value| format!("'{}'", plain(value).replace('\'', "''")));
    writeln!(out, "INSERT INTO {table} ({}) VALUES ({cells});", joined(row, ", ", |key, _| key.into()))
}

fn joined(row: &Row, separator: &str, cell: fn(&str, &Value) -> String) -> String {
    let scalars = row.iter().filter(|(_, value)| !value.is_array());
    scalars.map(|(key, value)| cell(key, value)).collect::<Vec<_>>().join(separator)
}

pub fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Bool(flag) => u8::from(*flag).to_string(),
        _ => value.to_string(),
    }
}

fn csv_cell(value: &Value) -> String {
    let text = plain(value).replace('"', "\"\"");
    // A spreadsheet would take such a file name for a formula.
    let guard = if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" };
    format!("\"{guard}{text}\"")
}

fn sql_type(value: &Value) -> &'static str {
    match value {
        Value::String(_) => "TEXT",
        _ if value.is_f64() => "REAL",
        _ => "INTEGER",
    }
}
