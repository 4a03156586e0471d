//! The fields that limit a reply token by token: which tokens it has, how long it reasons and what it keeps.

use dacapo::Request;

use crate::App;
use crate::engine::Engine;
use crate::error::{ApiError, Result};
use crate::fields::Field;
use crate::prompt::Prompt;

/// The spellings of llama-server, vLLM, Anthropic and OpenRouter. In each, -1 leaves it to the server.
const BUDGET_FIELDS: [&str; 6] = [
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
    "reasoning_budget",
    "thinking_token_budget",
    "thinking.budget_tokens",
    "reasoning.max_tokens",
];

pub struct Rules {
    min_tokens: usize,
    stop_tokens: Vec<u32>,
    /// Empty if all are allowed.
    allowed_tokens: Vec<u32>,
    keep_tokens: usize,
    reasoning_budget: Option<usize>,
    /// The field that set the budget, if the request did.
    budget_field: Option<&'static str>,
}

impl Rules {
    pub fn read(app: &App, engine: &Engine, body: &Field) -> Result<Self> {
        let mut budgets = Vec::new();
        for path in BUDGET_FIELDS {
            let field = body.at_path(path);
            let budget = field.integer(-1..=i64::MAX)?.and_then(|budget| usize::try_from(budget).ok());
            budgets.extend(budget.map(|budget| (budget, path)));
        }
        // The smallest of several obeys them all.
        let (budget, budget_field) = budgets.into_iter().min().unzip();
        let keep = body.at("n_keep").integer(-1..=i64::MAX)?;
        Ok(Self {
            min_tokens: body.at("min_tokens").count(0..=i64::MAX)?.unwrap_or(0),
            stop_tokens: token_ids(engine, &body.at("stop_token_ids"))?,
            allowed_tokens: token_ids(engine, &body.at("allowed_token_ids"))?,
            keep_tokens: keep.map_or(app.options.keep_tokens, |keep| keep.try_into().unwrap_or(usize::MAX)),
            reasoning_budget: budget.or(app.options.reasoning_budget),
            budget_field,
        })
    }

    /// The size of the lists that each sequence gets a copy of.
    pub fn list_bytes(&self) -> usize {
        size_of_val(&*self.stop_tokens) + size_of_val(&*self.allowed_tokens)
    }

    pub fn apply(&self, request: Request, prompt: &Prompt) -> Result<Request> {
        let mut request = request
            .min_tokens(self.min_tokens)
            .stop_tokens(self.stop_tokens.clone())
            .keep_tokens(self.keep_tokens.max(prompt.system_tokens));
        if !self.allowed_tokens.is_empty() {
            request = request.allowed_tokens(self.allowed_tokens.clone());
        }
        match (&prompt.parser, self.budget_field) {
            (Some(parser), _) => Ok(request.reasoning(parser.clone(), self.reasoning_budget)),
            (None, None) => Ok(request),
            (None, Some(field)) => Err(ApiError::invalid(format!(
                "{field} needs a template to tell where reasoning ends; use a chat route"
            ))),
        }
    }
}

/// Without repeats, so that the copies for each choice are no larger than the vocabulary.
fn token_ids(engine: &Engine, field: &Field) -> Result<Vec<u32>> {
    let last = engine.model.info().vocabulary as i64 - 1;
    let id =
        |item: Field| Ok(item.integer(0..=last)?.ok_or_else(|| item.error("must be a token id"))? as u32);
    let mut ids = field.items()?.map(id).collect::<Result<Vec<_>>>()?;
    ids.sort_unstable();
    ids.dedup();
    Ok(ids)
}
