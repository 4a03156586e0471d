//! Rules for arguments that are not written as JSON, from their JSON schema.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::lark::{ANY_TEXT, Lark, gap, literal, spaced, text_without};
use super::schema::json_rule;
use crate::reply::syntax::Arguments;
use crate::reply::tools::{Tool, declared_types, listed_values};
use crate::{Error, Result};

/// A rule's parameter has one bit for each property.
const MAX_PROPERTIES: usize = 64;
const MAX_DEPTH: usize = 128;
const MAX_VISITED_BYTES: usize = 16 << 20;
const ALL_TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
const UNENFORCED: [&str; 14] = [
    "not",
    "if",
    "oneOf",
    "contains",
    "prefixItems",
    "uniqueItems",
    "minProperties",
    "maxProperties",
    "patternProperties",
    "propertyNames",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
];

pub(super) struct ArgumentRules<'a> {
    lark: &'a mut Lark,
    tool: &'a Tool,
    syntax: &'a Arguments,
    lenient: bool,
    /// Rules by their schema's text, which is how recursive schemas find themselves.
    known: HashMap<String, String>,
    depth: usize,
    /// Bytes of schemas looked at, counting a part again for each reference to it.
    visited: usize,
}

impl<'a> ArgumentRules<'a> {
    pub fn new(lark: &'a mut Lark, tool: &'a Tool, syntax: &'a Arguments, lenient: bool) -> Self {
        Self { lark, tool, syntax, lenient, known: HashMap::new(), depth: 0, visited: 0 }
    }

    pub fn arguments(&mut self) -> Result<String> {
        let schema = &self.tool.parameters;
        super::check_size(schema.to_string().len())?;
        self.refuse_any(schema, &["$ref", "anyOf", "allOf", "enum", "const"])?;
        let body = self.object(schema)?;
        Ok(self.lark.rule(&body))
    }

    fn refuse_any(&self, schema: &Value, keywords: &[&str]) -> Result<()> {
        match keywords.iter().find(|&key| !matches!(schema[key], Value::Null | Value::Bool(false))) {
            Some(key) if !self.lenient => Err(Error::Grammar(format!(
                "{key:?} cannot be enforced here in this model's syntax for calls"
            ))),
            _ => Ok(()),
        }
    }

    /// The schema's text, unless the work so far has reached a limit.
    fn visit(&mut self, schema: &Value) -> Result<String> {
        let text = schema.to_string();
        self.visited += text.len();
        if self.depth > MAX_DEPTH
            || self.visited > MAX_VISITED_BYTES
            || self.lark.len() > super::MAX_SOURCE_BYTES
        {
            return Err(Error::Grammar("its schema is too large or too deep".into()));
        }
        Ok(text)
    }

    /// A rule for one value, with the closing tag if the syntax has one.
    fn value(&mut self, schema: &Value) -> Result<String> {
        let text = self.visit(schema)?;
        if let Some(name) = self.known.get(&text) {
            return Ok(name.clone());
        }
        let name = self.lark.name("r");
        self.known.insert(text, name.clone());
        self.depth += 1;
        let alternatives = self.alternatives(schema)?;
        self.depth -= 1;
        if alternatives.is_empty() || *schema == false {
            return Err(Error::Grammar(format!("no value matches {schema}")));
        }
        self.lark.define(&name, &alternatives.join(" | "));
        Ok(name)
    }

    fn alternatives(&mut self, schema: &Value) -> Result<Vec<String>> {
        let branches = match (schema.get("$ref"), schema["allOf"].as_array().map(Vec::as_slice)) {
            (Some(reference), _) => {
                let missing = || Error::Grammar(format!("$ref {reference} names nothing in the schema"));
                Some(std::slice::from_ref(self.tool.resolve(reference).ok_or_else(missing)?))
            }
            (_, Some(only @ [_])) => Some(only),
            _ => schema["anyOf"].as_array().map(Vec::as_slice),
        };
        if let Some(branches) = branches {
            self.refuse_any(
                schema,
                &["properties", "required", "items", "enum", "minimum", "maximum", "pattern"],
            )?;
            return branches.iter().map(|branch| self.value(branch)).collect();
        }
        self.refuse_any(schema, &["allOf"])?;
        if let Some(values) = listed_values(schema) {
            return Ok(values.iter().map(|value| literal(&self.spell(value))).collect());
        }
        let types = declared_types(schema);
        let types = if types.is_empty() { &ALL_TYPES[..] } else { &types };
        types.iter().map(|name| self.typed(schema, name)).collect()
    }

    fn typed(&mut self, schema: &Value, name: &str) -> Result<String> {
        self.visit(schema)?;
        let mut narrowed = schema.as_object().cloned().unwrap_or_default();
        narrowed.insert("type".into(), name.into());
        match (self.syntax, name) {
            (_, "string") => self.string(schema),
            (Arguments::Tagged(tags), _) => {
                for key in ["$defs", "definitions"] {
                    narrowed.extend(
                        self.tool.parameters.get(key).map(|schemas| (key.to_owned(), schemas.clone())),
                    );
                }
                let json = self.lark.rule(&json_rule(&narrowed.into(), self.lenient)?);
                Ok(format!("{json} {}", literal(&[tags.padding, tags.after_value].concat())))
            }
            (_, "array") => self.array(schema),
            (_, "object") => self.object(schema),
            _ => Ok(self.lark.rule(&json_rule(&narrowed.into(), self.lenient)?)),
        }
    }

    fn string(&mut self, schema: &Value) -> Result<String> {
        self.refuse_any(schema, &UNENFORCED)?;
        let (open, padding, close) = match self.syntax {
            Arguments::Tagged(tags) => ("", tags.padding, tags.after_value),
            Arguments::Quoted(quote) => (*quote, "", *quote),
            Arguments::Json => unreachable!("JSON arguments are llguidance's own"),
        };
        let mut text = text_without(close);
        if schema["minLength"].is_u64() || schema["maxLength"].is_u64() {
            text +=
                &format!(" & /(?s:.{})/", repeat(schema["minLength"].as_u64(), schema["maxLength"].as_u64()));
        }
        if let Some(pattern) = schema["pattern"].as_str() {
            let (before, pattern) = pattern.strip_prefix('^').map_or((ANY_TEXT, pattern), |rest| ("", rest));
            let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
            let (after, pattern) = anchored.map_or((ANY_TEXT, pattern), |rest| ("", rest));
            text += &format!(" & ({before} /(?:{})/ {after})", llguidance::regex_to_lark(pattern, "dw"));
        }
        Ok(self.lark.terminal(&format!("{} ({text}) {}", literal(open), literal(&[padding, close].concat()))))
    }

    fn array(&mut self, schema: &Value) -> Result<String> {
        self.refuse_any(schema, &UNENFORCED)?;
        let item = self.value(schema.get("items").unwrap_or(&json!({})))?;
        let (min, max) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
        let more = repeat(Some(min.saturating_sub(1)), max.map(|max| max.saturating_sub(1)));
        Ok(match max {
            Some(0) => literal("[]"),
            _ => format!(r#""[" ({item} ("," {item}){more}){} "]""#, if min == 0 { "?" } else { "" }),
        })
    }

    fn object(&mut self, schema: &Value) -> Result<String> {
        self.refuse_any(schema, &UNENFORCED)?;
        let (open, comma, close) = match self.syntax {
            Arguments::Tagged(_) => ("", "", ""),
            _ => (r#""{""#, r#"",""#, r#""}""#),
        };
        let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let mut properties: Map<String, Value> = required.map(|key| (key.to_owned(), json!({}))).collect();
        let required = properties.len();
        properties.extend(schema["properties"].as_object().cloned().unwrap_or_default());
        if properties.len() > MAX_PROPERTIES {
            return Err(Error::Grammar(format!("an object has more than {MAX_PROPERTIES} properties")));
        }
        let mut members = Vec::new();
        for (key, schema) in &properties {
            members.push(self.member(&literal(key), schema)?);
        }
        let unlisted = &schema["additionalProperties"];
        if members.is_empty() && (unlisted != false && schema["properties"].is_null() || unlisted.is_object())
        {
            let member = self.member(
                r"/[\w.-]{1,64}/",
                if unlisted.is_object() { unlisted } else { &Value::Bool(true) },
            )?;
            return Ok(format!("{open} ({member} ({comma} {member})*)? {close}"));
        }

        // Members come in any order. The parameter's bits mark those seen, the required ones lowest.
        let rest = self.lark.name("r");
        let mut first = Vec::from_iter((required == 0).then(|| literal("")));
        let mut later =
            vec![if required == 0 { literal("") } else { format!("\"\" %if is_ones([0:{required}])") }];
        for (bit, member) in members.iter().enumerate() {
            first.push(format!("{member} {rest}::{:#x}", 1u64 << bit));
            later.push(format!("{comma} {member} {rest}::set_bit({bit}) %if bit_clear({bit})"));
        }
        if !members.is_empty() {
            self.lark.define(&format!("{rest}::_ "), &later.join(" | "));
        }
        Ok(format!("{open} {} {close}", self.lark.rule(&first.join(" | "))))
    }

    /// A rule for a key, given as a terminal's body, and its value.
    fn member(&mut self, key: &str, schema: &Value) -> Result<String> {
        let key = self.lark.terminal(&match self.syntax {
            Arguments::Tagged(tags) => {
                format!(
                    "{} {} {key} {} {}",
                    gap(),
                    literal(tags.before_key),
                    spaced(tags.after_key),
                    literal(tags.padding)
                )
            }
            _ => format!(r#"{key} ":""#),
        });
        let value = self.value(schema)?;
        Ok(self.lark.rule(&format!("{key} {value}")))
    }

    /// A constant as the model writes it.
    fn spell(&self, value: &Value) -> String {
        let joined = |parts: Vec<String>| parts.join(",");
        match (self.syntax, value) {
            (Arguments::Tagged(tags), _) => {
                let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                [&text, tags.padding, tags.after_value].concat()
            }
            (Arguments::Quoted(quote), Value::String(text)) => format!("{quote}{text}{quote}"),
            (_, Value::Array(items)) => {
                format!("[{}]", joined(items.iter().map(|item| self.spell(item)).collect()))
            }
            (_, Value::Object(fields)) => {
                format!(
                    "{{{}}}",
                    joined(fields.iter().map(|(key, item)| format!("{key}:{}", self.spell(item))).collect())
                )
            }
            _ => value.to_string(),
        }
    }
}

fn repeat(min: Option<u64>, max: Option<u64>) -> String {
    format!("{{{},{}}}", min.unwrap_or(0), max.map(|max| max.to_string()).unwrap_or_default())
}
