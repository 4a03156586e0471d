//! Answers several questions in one batch.
//!
//!     cargo run --release -p dacapo --example answers -- MODEL.gguf "What is a fugue?" "Who was Bach?"

use std::collections::HashMap;
use std::error::Error;

use dacapo::{Event, Message, Model, ModelOptions, Request, Sampling, SessionOptions};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, questions @ ..] = &arguments[..] else {
        return Err("usage: answers MODEL QUESTION...".into());
    };

    let model = Model::open(path, &ModelOptions::new())?;
    let mut session = model.session(&SessionOptions::new().context(4096).sequences(8))?;

    let mut answers = HashMap::new();
    for question in questions {
        let prompt = model.chat_prompt(&[Message::new("user", question)])?;
        let request = Request::new(model.tokenizer()?.encode(&prompt));
        let id = session.submit(request.sampling(Sampling::greedy()).max_tokens(100))?;
        answers.insert(id, format!("> {question}\n"));
    }

    for event in session.events() {
        let answer = answers.entry(event.request()).or_default();
        match event {
            Event::Token { text, .. } => answer.push_str(&text),
            Event::Finished { usage, .. } => println!("{answer}\n({} tokens)\n", usage.generated_tokens),
            Event::Failed { error, .. } => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}
