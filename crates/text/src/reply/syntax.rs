//! How each family of templates writes reasoning and tool calls. The parser and the grammars both
//! read these tables, so they cannot disagree.

/// The marks around a model's reasoning.
#[derive(Debug)]
pub(crate) struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
}

static THINKING: [Thinking; 2] = [
    Thinking { open: "<|channel>thought", close: "<channel|>" },
    Thinking { open: "<think>", close: "</think>" },
];

/// Stands for the tool's name in a header, or the argument's name in a tag.
pub(crate) const NAME: &str = "NAME";

/// The most whitespace between two parts of a call.
pub(crate) const MAX_GAP: usize = 12;

/// A call is `open`, a header, arguments and `close`. Whitespace may separate the parts of each list.
#[derive(Debug)]
pub(crate) struct CallSyntax {
    /// Empty where a call is the whole reply and nothing marks it.
    pub open: &'static str,
    pub headers: &'static [&'static [&'static str]],
    pub arguments: Arguments,
    pub close: &'static [&'static str],
}

#[derive(Debug)]
pub(crate) enum Arguments {
    Json,
    /// Each value lies between tags; strings are raw and everything else is JSON.
    Tagged(Tags),
    /// Like JSON with bare keys, and raw strings between two of this quote.
    Quoted(&'static str),
}

#[derive(Debug)]
pub(crate) struct Tags {
    pub before_key: &'static str,
    pub after_key: &'static [&'static str],
    /// On both sides of a value, and no part of it.
    pub padding: &'static str,
    pub after_value: &'static str,
}

impl Arguments {
    /// The character that follows a header.
    pub fn first(&self) -> char {
        if matches!(self, Self::Tagged(_)) { '<' } else { '{' }
    }
}

/// Qwen2.5 and Qwen3, and the form taught to models whose template has no tools.
pub(crate) static TAGGED_JSON: CallSyntax = CallSyntax {
    open: "<tool_call>",
    headers: &[&["{", "\"name\"", ":", "\"NAME\"", ",", "\"arguments\"", ":"]],
    arguments: Arguments::Json,
    close: &["}", "</tool_call>"],
};

/// Llama 3.
static BARE_JSON: CallSyntax = CallSyntax {
    open: "",
    headers: &[
        &["{", "\"name\"", ":", "\"NAME\"", ",", "\"parameters\"", ":"],
        &["{", "\"type\"", ":", "\"function\"", ",", "\"name\"", ":", "\"NAME\"", ",", "\"parameters\"", ":"],
    ],
    arguments: Arguments::Json,
    close: &["}"],
};

/// Qwen3.5.
static PARAMETER_TAGS: CallSyntax = CallSyntax {
    open: "<tool_call>",
    headers: &[&["<function=NAME>"]],
    arguments: Arguments::Tagged(Tags {
        before_key: "<parameter=",
        after_key: &[">"],
        padding: "\n",
        after_value: "</parameter>",
    }),
    close: &["</function>", "</tool_call>"],
};

/// GLM.
static KEY_VALUE_TAGS: CallSyntax = CallSyntax {
    open: "<tool_call>",
    headers: &[&[NAME]],
    arguments: Arguments::Tagged(Tags {
        before_key: "<arg_key>",
        after_key: &["</arg_key>", "<arg_value>"],
        padding: "",
        after_value: "</arg_value>",
    }),
    close: &["</tool_call>"],
};

/// Gemma 4.
static QUOTED: CallSyntax = CallSyntax {
    open: "<|tool_call>",
    headers: &[&["call:NAME"]],
    arguments: Arguments::Quoted("<|\"|>"),
    close: &["<tool_call|>"],
};

/// Each syntax with a phrase that only its templates write; the most particular come first.
static CALL_SYNTAXES: [(&str, &CallSyntax); 5] = [
    ("<|tool_call>", &QUOTED),
    ("<arg_key>", &KEY_VALUE_TAGS),
    ("<parameter=", &PARAMETER_TAGS),
    ("<tool_call>", &TAGGED_JSON),
    ("\"parameters\": dictionary", &BARE_JSON),
];

impl Thinking {
    pub fn of_template(source: &str) -> Option<&'static Self> {
        THINKING.iter().find(|marks| source.contains(marks.open) || source.contains(marks.close))
    }
}

impl CallSyntax {
    pub fn of_template(source: &str) -> Option<&'static Self> {
        CALL_SYNTAXES.iter().find(|(phrase, _)| source.contains(phrase)).map(|(_, syntax)| *syntax)
    }

    fn uses(&self, mark: &str) -> bool {
        let in_arguments = match &self.arguments {
            Arguments::Json => false,
            Arguments::Tagged(tags) => {
                [tags.before_key, tags.after_value].contains(&mark) || tags.after_key.contains(&mark)
            }
            Arguments::Quoted(quote) => *quote == mark,
        };
        in_arguments || self.open == mark || self.close.contains(&mark)
    }
}

/// Whether a token is one of the marks above.
pub(crate) fn is_reply_markup(token: &str) -> bool {
    token.ends_with('>')
        && (THINKING.iter().any(|marks| marks.open.starts_with(token) || marks.close == token)
            || CALL_SYNTAXES.iter().any(|(_, syntax)| syntax.uses(token)))
}
