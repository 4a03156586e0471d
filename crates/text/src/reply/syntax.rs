//! How each family of templates writes reasoning and tool calls. The parser and the grammars both
//! read these tables, so they cannot disagree.

/// The marks around a model's reasoning.
#[derive(Debug)]
pub(crate) struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
}

static THINKING: [Thinking; 3] = [
    Thinking { open: "<|channel>thought", close: "<channel|>" },
    Thinking { open: "<think>", close: "</think>" },
    Thinking { open: "[THINK]", close: "[/THINK]" },
];

/// Stands for the tool's name in a header.
pub(crate) const NAME: &str = "{name}";
/// Stands for an id of letters, digits, `_` and `-` that the model makes up, and that nothing reads.
pub(crate) const ID: &str = "{id}";
pub(crate) const MAX_ID_BYTES: usize = 64;

/// The start, separator and end of a list of calls.
pub(crate) const LIST: [&str; 3] = ["[", ",", "]"];

/// Gemma 4's quote for [`Arguments::Quoted`].
pub(crate) const RAW_QUOTE: &str = "<|\"|>";
/// What can follow a value in [`Arguments::Quoted`].
pub(crate) const DELIMITERS: [&str; 3] = [",", "}", "]"];

/// The most whitespace between two parts of a call.
pub(crate) const MAX_GAP: usize = 12;

/// A call is `open`, one of the headers, arguments and one of the closes. Whitespace may separate the parts
/// of a header or a close.
#[derive(Debug)]
pub(crate) struct CallSyntax {
    /// Empty where a call is the whole reply and nothing marks it.
    pub open: &'static str,
    /// `open` comes only once, before a [list](LIST) of all the calls.
    pub in_list: bool,
    /// Whether a grammar offers whitespace between the parts. The parser always passes over it.
    pub has_gaps: bool,
    pub headers: &'static [&'static [&'static str]],
    pub arguments: Arguments,
    pub closes: &'static [&'static [&'static str]],
}

/// Raw strings have no escapes. So that one can hold its own closing mark, the mark ends it only where the
/// call goes on properly after it.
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
    /// On both sides of a value, and no part of it. A closing tag with no padding beside it is text.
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
    in_list: false,
    has_gaps: true,
    headers: &[&["{", "\"name\"", ":", "\"{name}\"", ",", "\"arguments\"", ":"]],
    arguments: Arguments::Json,
    closes: &[&["}", "</tool_call>"]],
};

/// Llama 3.
static BARE_JSON: CallSyntax = CallSyntax {
    open: "",
    in_list: false,
    has_gaps: true,
    headers: &[
        &["{", "\"name\"", ":", "\"{name}\"", ",", "\"parameters\"", ":"],
        &[
            "{",
            "\"type\"",
            ":",
            "\"function\"",
            ",",
            "\"name\"",
            ":",
            "\"{name}\"",
            ",",
            "\"parameters\"",
            ":",
        ],
    ],
    arguments: Arguments::Json,
    closes: &[&["}"]],
};

/// Qwen3.5.
static PARAMETER_TAGS: CallSyntax = CallSyntax {
    open: "<tool_call>",
    in_list: false,
    has_gaps: true,
    headers: &[&["<function={name}>"]],
    arguments: Arguments::Tagged(Tags {
        before_key: "<parameter=",
        after_key: &[">"],
        padding: "\n",
        after_value: "</parameter>",
    }),
    closes: &[&["</function>", "</tool_call>"]],
};

/// GLM.
static KEY_VALUE_TAGS: CallSyntax = CallSyntax {
    open: "<tool_call>",
    in_list: false,
    has_gaps: true,
    headers: &[&[NAME]],
    arguments: Arguments::Tagged(Tags {
        before_key: "<arg_key>",
        after_key: &["</arg_key>", "<arg_value>"],
        padding: "",
        after_value: "</arg_value>",
    }),
    closes: &[&["</tool_call>"]],
};

/// Gemma 4.
static QUOTED: CallSyntax = CallSyntax {
    open: "<|tool_call>",
    in_list: false,
    has_gaps: true,
    headers: &[&["call:{name}"]],
    arguments: Arguments::Quoted(RAW_QUOTE),
    closes: &[&["<tool_call|>"]],
};

const MISTRAL_OPEN: &str = "[TOOL_CALLS]";

/// Mistral Small 3.2, Magistral, Devstral and Ministral 3.
static MISTRAL: CallSyntax = CallSyntax {
    open: MISTRAL_OPEN,
    in_list: false,
    has_gaps: false,
    headers: &[&[NAME, "[ARGS]"], &[NAME, "[CALL_ID]", ID, "[ARGS]"]],
    arguments: Arguments::Json,
    closes: &[&[]],
};

/// Mistral 7B v0.3, Nemo and Small 3.1.
static MISTRAL_LIST: CallSyntax = CallSyntax {
    open: MISTRAL_OPEN,
    in_list: true,
    has_gaps: true,
    headers: TAGGED_JSON.headers,
    arguments: Arguments::Json,
    closes: &[&["}"], &[",", "\"id\"", ":", "\"", ID, "\"", "}"]],
};

/// Each syntax with a phrase that only its templates write; the most particular come first.
static CALL_SYNTAXES: [(&str, &CallSyntax); 7] = [
    ("[ARGS]", &MISTRAL),
    (MISTRAL_OPEN, &MISTRAL_LIST),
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
        let (_, syntax) = CALL_SYNTAXES.iter().find(|(phrase, _)| source.contains(phrase))?;
        // Some families write the same tags within other marks.
        let is_lookalike = source.contains("tool_calls") && !source.contains(syntax.open);
        (!is_lookalike).then_some(*syntax)
    }

    /// Whether its templates refuse the id of an earlier call unless it is nine letters and digits.
    pub fn needs_short_ids(&self) -> bool {
        self.open == MISTRAL_OPEN
    }

    /// What can come after a tagged value's closing tag.
    pub fn after_argument(&self, tags: &Tags) -> impl Iterator<Item = &'static str> + use<> {
        [tags.before_key].into_iter().chain(self.closes[0].iter().copied())
    }

    fn uses(&self, mark: &str) -> bool {
        let in_arguments = match &self.arguments {
            Arguments::Json => false,
            Arguments::Tagged(tags) => {
                [tags.before_key, tags.after_value].contains(&mark) || tags.after_key.contains(&mark)
            }
            Arguments::Quoted(quote) => *quote == mark,
        };
        let mut parts = self.headers.iter().chain(self.closes);
        in_arguments || self.open == mark || parts.any(|parts| parts.contains(&mark))
    }
}

/// Whether a token is one of the marks above.
pub(crate) fn is_reply_markup(token: &str) -> bool {
    token.ends_with(['>', ']'])
        && (THINKING.iter().any(|marks| marks.open.starts_with(token) || marks.close == token)
            || CALL_SYNTAXES.iter().any(|(_, syntax)| syntax.uses(token)))
}
