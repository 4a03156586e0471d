//! Jinja chat templates, rendered as transformers renders them.

mod python;

use std::fmt::Write;
use std::io;

use chrono::{Local, NaiveDateTime};
use dacapo_gguf::{Gguf, with_unix_line_ends};
use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, ErrorKind, Value};
use serde_json::Map;

use crate::stack::on_large_stack;
use crate::{Error, Result, Tokenizer};

/// Instructions for one rendering. Some templates are quadratic; this allows them 2,000 messages.
const FUEL: u64 = 20_000_000;
const MAX_PROMPT_BYTES: usize = 64 << 20;
/// Eight times the largest published template. A chain of operators this long still fits the stack.
const MAX_SOURCE_BYTES: usize = 128 << 10;
const NAME: &str = "template";

/// Marks the errors that a template raises on purpose.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

/// A compiled chat template.
pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
}

impl ChatTemplate {
    pub fn new(source: &str) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            let limit = MAX_SOURCE_BYTES >> 10;
            return Err(Error::Template(format!("it is longer than {limit} KiB; give a shorter one")));
        }
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_formatter(|out, _, value| Ok(out.write_str(&python::string(value)?)?));
        environment.add_filter("string", python::string);
        environment.add_filter("trim", python::trim);
        environment.add_filter("tojson", |value: &Value, rest: Rest<Value>| python::tojson(value, &rest));
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map | ValueKind::String)
        });
        environment.add_function("raise_exception", |message: String| -> Result<Value, minijinja::Error> {
            Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
        });
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        // Python's Jinja reads any line end as `\n`, and so must a template that was saved on Windows be read.
        let plain = without_generation_tags(&with_unix_line_ends(source.trim_start_matches('\u{feff}')));
        let compiled = on_large_stack(|| environment.add_template_owned(NAME, plain));
        compiled.map_err(Error::Template)?.map_err(explain)?;
        Ok(Self { environment, source: source.to_owned() }.with_clock(|| Local::now().naive_local()))
    }

    /// The file's own template, if it has one, with its `bos_token` and `eos_token`.
    pub fn from_gguf(file: &Gguf, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let source: Option<&str> = file.metadata().get("tokenizer.chat_template")?;
        source.map(|source| Ok(Self::new(source)?.with_tokens(tokenizer))).transpose()
    }

    /// Defines `bos_token` and `eos_token`.
    pub fn with_tokens(mut self, tokenizer: &Tokenizer) -> Self {
        for (name, id) in [("bos_token", tokenizer.bos()), ("eos_token", tokenizer.eos())] {
            self.environment.add_global(name, tokenizer.decode(id.as_slice()));
        }
        self
    }

    /// Replaces the local time that `strftime_now` prints.
    pub fn with_clock(mut self, now: fn() -> NaiveDateTime) -> Self {
        self.environment.add_function(
            "strftime_now",
            move |format: &str| -> Result<String, minijinja::Error> {
                let mut text = String::new();
                write!(text, "{}", now().format(format))?;
                Ok(text)
            },
        );
        self
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Renders with `messages`, `add_generation_prompt` and any further variables.
    ///
    /// Most templates write BOS themselves, so encode the result without adding another.
    pub fn render(&self, variables: &Map<String, serde_json::Value>) -> Result<String> {
        let mut prompt = Bounded(Vec::new());
        let template = self.environment.get_template(NAME).map_err(explain)?;
        template.render_captured_to(variables, &mut prompt).map_err(explain)?;
        Ok(String::from_utf8_lossy(&prompt.0).into_owned())
    }
}

/// transformers' `{% generation %}` blocks only mark text for training.
fn without_generation_tags(source: &str) -> String {
    let mut parts = source.split("{%");
    let mut result = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        result += "{%";
        result += &match tag {
            Some("generation") => part.replacen("generation", "if true", 1),
            Some("endgeneration") => part.replacen("generation", "if", 1),
            _ => part.to_owned(),
        };
    }
    result
}

fn explain(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    match (causes.find_map(|cause| cause.downcast_ref::<Raised>()), error.kind()) {
        (Some(Raised(message)), _) => Error::Refused(message.clone()),
        (_, ErrorKind::OutOfFuel) => {
            Error::Template(format!("it ran past {FUEL} steps; send fewer messages"))
        }
        (_, ErrorKind::WriteFailure) => {
            Error::Template(format!("its text is malformed or longer than {} MiB", MAX_PROMPT_BYTES >> 20))
        }
        _ => Error::Template(error.to_string()),
    }
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PROMPT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
