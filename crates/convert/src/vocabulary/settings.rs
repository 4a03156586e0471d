//! What surrounds a tokenizer's model: added tokens, their roles and the chat templates.
//!
//! Each is spread over several files, depending on the version of transformers that wrote them.

use std::collections::BTreeMap;

use dacapo_gguf::Metadata;
use serde_json::Value;

use super::tokenizer_json::{AddedToken, TokenizerJson};
use crate::Result;
use crate::converter::Converter;

/// Each role as transformers and as GGUF name it.
const ROLES: [(&str, &str); 4] = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];

pub struct Settings {
    /// Where two have the same id, the later one holds.
    pub added_tokens: Vec<AddedToken>,
    pub add_bos: Option<bool>,
    pub add_eos: Option<bool>,
    pub space_prefix: Option<bool>,
    /// For each of [`ROLES`], the text that the tokenizer gives it and the id that the model does.
    named: Vec<(Option<String>, Option<usize>)>,
    /// The tokens that end generation.
    stops: Vec<usize>,
    templates: BTreeMap<String, String>,
}

impl Settings {
    pub fn read(model: &Converter, json: Option<&TokenizerJson>) -> Result<Self> {
        let read = |name| model.folder.json::<Value>(name).map(Option::unwrap_or_default);
        let (config, special) = (read("tokenizer_config.json")?, read("special_tokens_map.json")?);
        let frame = json.and_then(TokenizerJson::frame);
        let [first, last] = frame.unwrap_or_default();

        let mut named = Vec::new();
        for ((role, _), framing) in ROLES.into_iter().zip([first, last, None, None]) {
            let key = format!("{role}_token");
            let text = token_text(&config[&key]).or(token_text(&special[&key])).or(framing);
            let id = ids(&model.config.get(&format!("{key}_id"))?.unwrap_or_default()).first().copied();
            named.push((text.map(String::from), id));
        }
        let adds = |key: &str, framing: Option<&str>, text: &Option<String>| {
            config[key].as_bool().or(framing.map(|framing| Some(framing) == text.as_deref()))
        };
        let generation = read("generation_config.json")?;
        Ok(Self {
            added_tokens: added_tokens(&read("added_tokens.json")?, &config, json),
            add_bos: adds("add_bos_token", first, &named[0].0),
            add_eos: adds("add_eos_token", last, &named[1].0),
            space_prefix: config["add_prefix_space"].as_bool(),
            named,
            stops: [
                ids(&generation["eos_token_id"]),
                ids(&model.config.get("eos_token_id")?.unwrap_or_default()),
            ]
            .concat(),
            templates: match model.folder.text("chat_template.jinja")? {
                Some(template) => templates(&template.into()),
                None if config["chat_template"].is_null() => {
                    templates(&read("chat_template.json")?["chat_template"])
                }
                None => templates(&config["chat_template"]),
            },
        })
    }

    /// Token ids, all below `size`, by the GGUF name of their role.
    pub fn roles(&self, find: impl Fn(&str) -> Option<usize>, size: usize) -> BTreeMap<&'static str, usize> {
        let mut roles = BTreeMap::new();
        for ((_, role), (text, id)) in ROLES.into_iter().zip(&self.named) {
            roles
                .extend(text.as_deref().and_then(&find).or(*id).filter(|&id| id < size).map(|id| (role, id)));
        }
        // GGUF has no list of stop tokens, but two more roles that end generation.
        let mut stops: Vec<_> = roles.get("eos").into_iter().copied().collect();
        for &id in self.stops.iter().filter(|&&id| id < size) {
            if stops.len() < 3 && !stops.contains(&id) {
                stops.push(id);
            }
        }
        roles.extend(["eos", "eot", "eom"].into_iter().zip(stops));
        roles
    }

    pub fn write_templates(mut self, metadata: &mut Metadata) {
        if let Some(template) = self.templates.remove("default") {
            metadata.insert("tokenizer.chat_template", template);
        }
        if !self.templates.is_empty() {
            metadata.insert("tokenizer.chat_templates", self.templates.keys().cloned().collect::<Vec<_>>());
        }
        for (name, template) in self.templates {
            metadata.insert(format!("tokenizer.chat_template.{name}"), template);
        }
    }
}

fn added_tokens(plain: &Value, config: &Value, json: Option<&TokenizerJson>) -> Vec<AddedToken> {
    let plain = plain.as_object().into_iter().flatten().filter_map(|(content, id)| {
        Some(AddedToken { id: *ids(id).first()?, content: content.clone(), special: false })
    });
    let described =
        config["added_tokens_decoder"].as_object().into_iter().flatten().filter_map(|(id, token)| {
            Some(AddedToken { id: id.parse().ok()?, ..serde_json::from_value(token.clone()).ok()? })
        });
    plain.chain(json.into_iter().flat_map(|json| json.added_tokens.clone())).chain(described).collect()
}

/// A token is given as its text or as an object.
fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// One id or a list of them.
fn ids(value: &Value) -> Vec<usize> {
    let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    list.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

/// One template or a list of named ones.
fn templates(value: &Value) -> BTreeMap<String, String> {
    let named = value.as_array().into_iter().flatten().filter_map(|entry| {
        let name = entry["name"].as_str()?.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        Some((name, entry["template"].as_str()?.into()))
    });
    named.chain(value.as_str().map(|template| ("default".into(), template.into()))).collect()
}
