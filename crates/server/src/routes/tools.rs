//! A request's tools, as the plain functions that chat templates know.

use std::collections::{HashMap, HashSet};

use dacapo::{Chat, ToolChoice};
use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::fields::Field;

/// The one parameter of the function that stands for a custom tool.
pub const CUSTOM_INPUT: &str = "input";

/// How a call reaches the client.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ToolKind {
    #[default]
    Function,
    /// Takes free text instead of JSON.
    Custom,
    /// Finds deferred tools.
    Search,
}

/// A tool as its client names it.
#[derive(Clone, Default)]
pub struct Address {
    pub kind: ToolKind,
    pub namespace: Option<String>,
    pub name: String,
}

impl Address {
    pub fn function(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// The name by which the model knows it.
    pub fn qualified(&self) -> String {
        self.namespace
            .as_ref()
            .map_or_else(|| self.name.clone(), |namespace| format!("{namespace}.{}", self.name))
    }
}

pub struct Tool {
    pub address: Address,
    /// `{"type": "function", "function": ...}`.
    pub definition: Value,
    /// The model learns of it from a search, not from the list at the prompt's start.
    pub deferred: bool,
}

impl Tool {
    /// `source` is the client's definition, whose flags are spelt alike in every API.
    pub fn new(
        address: Address,
        description: Option<String>,
        parameters: &Value,
        source: &Field,
    ) -> Result<Self> {
        let mut function = json!({"name": address.qualified()});
        let strict = source.at("strict").flag()?.then_some(true);
        for (key, value) in [
            ("description", description.into()),
            ("parameters", parameters.clone()),
            ("strict", strict.into()),
        ] {
            if value != Value::Null {
                function[key] = value;
            }
        }
        let definition = json!({"type": "function", "function": function});
        Ok(Self { address, definition, deferred: source.at("defer_loading").flag()? })
    }

    /// The text that tells the model of a tool in the middle of a conversation.
    pub fn announcement(&self) -> String {
        format!("You can now call this tool: {}", self.definition["function"])
    }
}

/// Whether the model itself may call the tool, and not only code that the provider would run.
pub fn is_direct(tool: &Field) -> Result<bool> {
    Ok(tool.at("allowed_callers").get::<Vec<&str>>()?.is_none_or(|callers| callers.contains(&"direct")))
}

#[derive(Default)]
pub struct Tools {
    list: Vec<Option<Tool>>,
    /// Places in `list`.
    by_qualified_name: HashMap<String, usize>,
    by_bare_name: HashMap<String, usize>,
    /// The request also has tools that only their provider can run.
    pub has_hosted: bool,
    /// The client searches for deferred tools when the model asks. Without that they are all listed.
    pub can_search: bool,
}

impl Tools {
    pub fn add(&mut self, tool: Tool) {
        self.by_qualified_name.insert(tool.address.qualified(), self.list.len());
        self.by_bare_name.entry(tool.address.name.clone()).or_insert(self.list.len());
        self.list.push(Some(tool));
    }

    /// Adds a tool that the conversation brings, in the place of any with its name.
    pub fn update(&mut self, mut tool: Tool) {
        match self.by_qualified_name.get(&tool.address.qualified()) {
            Some(&place) => {
                tool.deferred &= self.list[place].as_ref().is_none_or(|old| old.deferred);
                self.list[place] = Some(tool);
            }
            None => self.add(tool),
        }
    }

    pub fn remove(&mut self, name: &str) {
        if let Some(&place) = self.by_qualified_name.get(name) {
            self.list[place] = None;
        }
    }

    pub fn get(&self, qualified: &str) -> Option<&Tool> {
        self.list[*self.by_qualified_name.get(qualified)?].as_ref()
    }

    /// The model's name for the tool that `field` names. A client may leave out the namespace.
    pub fn resolve(&self, field: &Field) -> Result<String> {
        let address = Address {
            namespace: field.at("namespace").get()?,
            ..Address::function(field.at("name").require()?)
        };
        let qualified = address.qualified();
        let bare = self.by_bare_name.get(&qualified).filter(|_| self.get(&qualified).is_none());
        Ok(bare
            .and_then(|&place| self.list[place].as_ref())
            .map_or(qualified, |tool| tool.address.qualified()))
    }

    /// Each tool by the model's name for it.
    pub fn addresses(&self) -> HashMap<String, Address> {
        self.list.iter().flatten().map(|tool| (tool.address.qualified(), tool.address.clone())).collect()
    }

    /// Applies OpenAI's `tool_choice` and `parallel_tool_calls`.
    pub fn offer_as_openai(mut self, chat: Chat, body: &Field) -> Result<Chat> {
        let field = body.at("tool_choice");
        let choice = match (field.value.as_str(), field.value["type"].as_str()) {
            _ if !field.is_present() => ToolChoice::Auto,
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("none"), _) => ToolChoice::None,
            (Some("required"), _) => ToolChoice::Required,
            (_, Some("allowed_tools")) => self.keep_allowed(&inner(&field, "allowed_tools"))?,
            _ if field.value.is_object() => match self.named_by(&field)? {
                Some(name) => ToolChoice::Named(name),
                None => return Err(forces_hosted()),
            },
            _ => return Err(field.error("must be auto, none, required, or an object that names a tool")),
        };
        Ok(self
            .offer(chat, choice)?
            .parallel_tool_calls(body.at("parallel_tool_calls").get()?.unwrap_or(true)))
    }

    /// The tool that an entry of `tool_choice` names; none if it is hosted.
    fn named_by(&self, entry: &Field) -> Result<Option<String>> {
        match entry.at("type").get()?.unwrap_or("function") {
            kind @ ("function" | "custom") => self.resolve(&inner(entry, kind)).map(Some),
            kind => {
                Ok(self.get(kind).filter(|tool| tool.address.kind == ToolKind::Search).map(|_| kind.into()))
            }
        }
    }

    fn keep_allowed(&mut self, allowed: &Field) -> Result<ToolChoice> {
        let (mut names, mut namespaces) = (HashSet::new(), HashSet::new());
        for entry in allowed.at("tools").items()? {
            if entry.value["type"] == "namespace" {
                namespaces.insert(entry.at("name").require::<&str>()?);
            } else if let Some(name) = self.named_by(&entry)? {
                self.get(&name).ok_or_else(|| entry.error("names a tool that is not in tools"))?;
                names.insert(name);
            }
        }
        for slot in &mut self.list {
            slot.take_if(|Tool { address, .. }| {
                !names.contains(&address.qualified())
                    && !address.namespace.as_deref().is_some_and(|namespace| namespaces.contains(namespace))
            });
        }
        self.can_search = false;
        match allowed.at("mode").get()? {
            None | Some("auto") => Ok(ToolChoice::Auto),
            Some("required") => Ok(ToolChoice::Required),
            Some(_) => Err(allowed.at("mode").error("must be auto or required")),
        }
    }

    pub fn offer(self, chat: Chat, choice: ToolChoice) -> Result<Chat> {
        let (has_choice, defers) = match &choice {
            ToolChoice::Named(name) => {
                (self.get(name).is_some(), self.get(name).is_some_and(|tool| !tool.deferred))
            }
            ToolChoice::Required => (self.list.iter().any(Option::is_some), true),
            _ => (true, true),
        };
        if !has_choice && self.has_hosted {
            return Err(forces_hosted());
        }
        let defers = defers && self.can_search && self.list.iter().flatten().any(|tool| !tool.deferred);
        let definition = |mut tool: Tool| {
            if defers && tool.deferred {
                tool.definition["defer_loading"] = true.into();
            }
            tool.definition
        };
        Ok(chat.tools(self.list.into_iter().flatten().map(definition).collect()).tool_choice(choice))
    }
}

/// Chat completions nest an object under its type's name, and responses do not.
fn inner<'a>(field: &Field<'a>, key: &str) -> Field<'a> {
    Some(field.at(key)).filter(Field::is_present).unwrap_or_else(|| field.clone())
}

fn forces_hosted() -> ApiError {
    ApiError::invalid(
        "tool_choice forces a tool that the client does not define, such as a hosted one; the server runs no tools itself",
    )
}
