//! From training data to examples.

use dacapo_graph::{Example, NO_TARGET};
use dacapo_text::Conversation;
use rayon::prelude::*;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::model::Model;

const USUAL_CONTEXT: usize = 512;
const MOST_AUTOMATIC_CONTEXT: usize = 4096;
const LINE_FORMS: &str = r#"each line must be {"messages": [...]} or {"text": "..."}"#;

/// What an adapter learns from.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum TrainingData<'a> {
    /// A text, every token of which is learned.
    Text(&'a str),
    /// JSON Lines. A line is `{"text": ...}`, or `{"messages": [...], "tools": [...]}` in the form of OpenAI's
    /// chats, of which the assistant's turns are learned. Blank lines are skipped.
    Lines(&'a str),
}

impl<'a> TrainingData<'a> {
    pub(super) fn source(self) -> &'a str {
        let (Self::Text(source) | Self::Lines(source)) = self;
        source.trim_start_matches('\u{feff}')
    }
}

enum Record {
    Text(Vec<u32>),
    Chat(Vec<Example>),
}

pub struct Examples {
    /// Those of a group overlap, so they are held out together or not at all.
    pub groups: Vec<Vec<Example>>,
    pub context: usize,
    pub notes: Vec<String>,
}

pub fn examples(model: &Model, data: TrainingData<'_>, context: Option<usize>) -> Result<Examples> {
    let (tokenizer, source) = (model.tokenizer()?, data.source());
    let records = match data {
        TrainingData::Text(_) => vec![(1, Record::Text(tokenizer.encode(source)))],
        TrainingData::Lines(_) => {
            let lines: Vec<_> =
                (1..).zip(source.lines()).filter(|(_, line)| !line.trim().is_empty()).collect();
            let read = |&(number, line): &(usize, &str)| match record(model, line) {
                Ok(record) => Ok((number, record)),
                Err(cause) => Err(Error::Invalid(format!("line {number} of the training data: {cause}"))),
            };
            // Collected twice, so that it is always the first bad line that is reported.
            lines.par_iter().map(read).collect::<Vec<_>>().into_iter().collect::<Result<_>>()?
        }
    };
    let chats = records
        .iter()
        .filter_map(|(_, record)| if let Record::Chat(chat) = record { Some(chat) } else { None });
    let longest = chats.flatten().map(|example| example.tokens.len()).max().unwrap_or(0);
    let automatic = longest.next_multiple_of(USUAL_CONTEXT).clamp(USUAL_CONTEXT, MOST_AUTOMATIC_CONTEXT);
    let context = context.unwrap_or(automatic.min(model.info().context));

    let (mut groups, mut cut_lines) = (Vec::new(), Vec::new());
    for (number, record) in records {
        match record {
            Record::Text(tokens) => {
                groups.extend(pieces(&tokens, tokenizer.bos(), context).map(|piece| vec![piece]))
            }
            Record::Chat(chat) => {
                cut_lines.extend(chat.iter().any(|example| example.tokens.len() > context).then_some(number));
                groups.push(chat.into_iter().filter_map(|example| trimmed(example, context)).collect());
            }
        }
    }
    groups.retain(|group| !group.is_empty());
    if groups.is_empty() {
        let remedy =
            if cut_lines.is_empty() { "give it more text" } else { "raise -c so that the answers fit" };
        return Err(Error::Invalid(format!("the training data has nothing to learn from; {remedy}")));
    }
    let cut = |first| {
        let count = cut_lines.len();
        format!(
            "{count} chats, first on line {first}, lose their ends to the context of {context}; -c {longest} fits all"
        )
    };
    Ok(Examples { groups, context, notes: cut_lines.first().map(cut).into_iter().collect() })
}

/// Each token but a text's first is learned once. Every piece starts with BOS if the model wants that.
fn pieces(tokens: &[u32], bos: Option<u32>, context: usize) -> impl Iterator<Item = Example> {
    (0..tokens.len().saturating_sub(1)).step_by(context).map(move |start| {
        let mut piece = tokens[start..tokens.len().min(start + context + 1)].to_vec();
        piece[0] = bos.unwrap_or(piece[0]);
        Example::new(&piece, |_| true)
    })
}

/// Up to the last target within the context, if there is one.
fn trimmed(mut example: Example, context: usize) -> Option<Example> {
    example.targets.truncate(context);
    let len = example.targets.iter().rposition(|&target| target != NO_TARGET)? + 1;
    example.tokens.truncate(len);
    example.targets.truncate(len);
    Some(example)
}

fn record(model: &Model, line: &str) -> Result<Record, String> {
    let mut value: Value = serde_json::from_str(line).map_err(|error| {
        let cause = error.to_string();
        format!(
            "{} at column {}; {LINE_FORMS}",
            cause.split(" at line").next().unwrap_or_default(),
            error.column()
        )
    })?;
    let mut take = |key| value.get_mut(key).map(Value::take).unwrap_or_default();
    let tokenizer = model.tokenizer().map_err(|error| error.to_string())?;
    let (messages, tools) = match (take("messages"), take("tools"), take("text")) {
        (Value::Array(messages), Value::Array(tools), _) => (messages, tools),
        (Value::Array(messages), Value::Null, _) => (messages, Vec::new()),
        (Value::Array(_), ..) => return Err("tools must be a list".into()),
        (Value::Null, _, Value::String(text)) => {
            return Ok(Record::Text(tokenizer.encode(&text).into_iter().chain(tokenizer.0.eos()).collect()));
        }
        _ => return Err(LINE_FORMS.into()),
    };
    let format = model.chat_format().map_err(|error| error.to_string())?;
    let turns = format.assistant_turns(&Conversation { messages, tools, ..Conversation::default() });
    let turns = turns.map_err(|error| error.to_string())?;
    Ok(Record::Chat(chat(turns.iter().map(|turn| turn.each_ref().map(|text| tokenizer.encode(text))))))
}

/// From the tokens before and after each of the assistant's turns. Turns share an example, unless the
/// template rewrites earlier ones, as it does to drop their reasoning.
fn chat(turns: impl Iterator<Item = [Vec<u32>; 2]>) -> Vec<Example> {
    let mut chains: Vec<(Vec<u32>, Vec<bool>)> = Vec::new();
    for [prompt, whole] in turns {
        let mut learned = chains
            .pop_if(|(tokens, _)| prompt.starts_with(tokens) && whole.starts_with(tokens))
            .unwrap_or_default()
            .1;
        learned.resize(prompt.iter().zip(&whole).take_while(|(a, b)| a == b).count(), false);
        learned.resize(whole.len(), true);
        chains.push((whole, learned));
    }
    chains.iter().map(|(tokens, learned)| Example::new(tokens, |index| learned[index])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO: u32 = NO_TARGET;

    fn example(tokens: &[u32], targets: &[u32]) -> Example {
        Example { tokens: tokens.into(), targets: targets.into() }
    }

    #[test]
    fn every_token_of_a_text_is_a_target_once() {
        let cut = |bos| pieces(&[9, 1, 2, 3, 4, 5], bos, 3).collect::<Vec<_>>();
        assert_eq!(cut(None), [example(&[9, 1, 2], &[1, 2, 3]), example(&[3, 4], &[4, 5])]);
        assert_eq!(cut(Some(9)), [example(&[9, 1, 2], &[1, 2, 3]), example(&[9, 4], &[4, 5])]);
        assert_eq!(pieces(&[9], None, 3).count(), 0);
    }

    #[test]
    fn only_answers_are_learned_and_rewritten_history_starts_anew() {
        let turns = [
            [vec![1, 2], vec![1, 2, 3]],
            [vec![1, 2, 3, 4], vec![1, 2, 3, 4, 5, 6]],
            [vec![1, 2, 7], vec![1, 2, 7, 8]],
        ];
        let examples = chat(turns.into_iter());
        assert_eq!(
            examples,
            [example(&[1, 2, 3, 4, 5], &[NO, 3, NO, 5, 6]), example(&[1, 2, 7], &[NO, NO, 8])]
        );
        assert_eq!(trimmed(examples[0].clone(), 3), Some(example(&[1, 2], &[NO, 3])));
        assert_eq!(trimmed(examples[1].clone(), 2), None);
    }
}
