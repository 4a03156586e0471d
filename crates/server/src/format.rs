//! The fields that constrain a reply's form.

use dacapo::Format;
use serde_json::json;

use crate::error::Result;
use crate::fields::Field;

/// A form for the reply, with the field that asked for it.
pub type AskedFormat<'a> = Option<(Field<'a>, Format)>;

/// From `typed`, which is the route's `{"type": ...}` object, or from `json_schema` or `grammar`.
pub fn asked_format<'a>(body: &Field<'a>, typed: Field<'a>) -> Result<AskedFormat<'a>> {
    let typed = typed.object()?;
    let schema = [&typed.value["json_schema"]["schema"], &typed.value["schema"]]
        .into_iter()
        .find(|schema| !schema.is_null());
    let by_type = match (typed.at("type").get()?, schema) {
        (None, _) if !typed.is_present() => None,
        (Some("text"), _) => None,
        (Some("json_object" | "json_schema"), Some(schema)) if *schema != json!({}) => Some(schema.clone()),
        (Some("json_object"), _) => Some(json!({"type": "object"})),
        (Some("json_schema"), Some(schema)) => Some(schema.clone()),
        (Some("json_schema"), None) => return Err(typed.error("has the type json_schema and no schema")),
        _ => return Err(typed.at("type").error("must be text, json_object or json_schema")),
    };
    let (schema, grammar) = (body.at("json_schema"), body.at("grammar"));
    let formats = [
        by_type.map(|schema| (typed, Format::JsonSchema(schema))),
        schema.get()?.map(|value| (schema, Format::JsonSchema(value))),
        grammar
            .get()?
            .filter(|source: &String| !source.is_empty())
            .map(|source| (grammar, Format::Gbnf(source))),
    ];
    let mut formats = formats.into_iter().flatten();
    match (formats.next(), formats.next()) {
        (Some(_), Some((second, _))) => {
            Err(second.error("cannot be combined with another constraint on the reply"))
        }
        (format, _) => Ok(format),
    }
}
