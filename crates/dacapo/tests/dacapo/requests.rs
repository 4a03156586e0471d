use dacapo::{Constraint, Error, Finish, Request, Sampling, Session, SessionOptions};
use dacapo_gguf::{BlockType, Gguf, Tensor};

use crate::{answer, answers, fixture, open, random_prompt};

const EOS: u32 = 2;

fn session() -> Session {
    open(fixture("llama")).session(&SessionOptions::new().context(64).sequences(2)).unwrap()
}

/// Allows one token after another, and then none.
struct Script(Vec<u32>);

impl Constraint for Script {
    fn mask(&mut self, allowed: &mut [u32]) -> Result<(), String> {
        let token = self.0.first().ok_or("the script has ended")?;
        assert!(allowed.iter().all(|&word| word == u32::MAX));
        allowed.fill(0);
        allowed[*token as usize / 32] = 1 << (token % 32);
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        assert_eq!(token, self.0.remove(0));
        Ok(())
    }
}

/// A request that says `text`, in lower-case letters, and then ends it.
fn saying(text: &str) -> Request {
    let letters = text.bytes().map(|letter| u32::from(letter - b'a') + 5);
    Request::new([1]).constraint(Script(letters.chain([EOS]).collect()))
}

#[test]
fn text_stops_before_a_stop_string_and_withheld_text_is_not_lost() {
    let mut session = session();
    let mut said = |request| {
        let answer = answer(&mut session, request);
        (answer.text, answer.end.unwrap().unwrap(), answer.usage.generated_tokens)
    };
    assert_eq!(said(saying("banana").stop("").stop("nan")), ("ba".into(), Finish::Stop("nan".into()), 5));
    assert_eq!(said(saying("banana").stop("nan").max_tokens(4)), ("bana".into(), Finish::MaxTokens, 4));
    assert_eq!(said(saying("banana").stop("nap")), ("banana".into(), Finish::EndOfText, 7));
}

/// A request that prefers these tokens to all others, the first most.
fn preferring(tokens: &[u32]) -> Request {
    let mut sampling = Sampling::greedy();
    sampling.bias =
        tokens.iter().zip(1..).map(|(&token, rank)| (token, 1000.0 - 100.0 * rank as f32)).collect();
    Request::new([1]).sampling(sampling).max_tokens(6)
}

#[test]
fn a_stop_token_ends_the_text_and_is_left_out_of_it() {
    let stopped = answer(&mut session(), saying("abcd").stop("bx").stop_tokens([9, 7]));
    assert_eq!(
        (&*stopped.text, stopped.tokens, stopped.end),
        ("ab", vec![5, 6, 7], Some(Ok(Finish::EndOfText)))
    );
    let named = answer(&mut session(), preferring(&[EOS]).ignore_end_of_text(true).stop_tokens([EOS]));
    assert_eq!(named.tokens, [EOS]);
    for bad in [&[64][..], &[5; 1025]] {
        assert!(matches!(session().submit(saying("a").stop_tokens(bad)), Err(Error::Invalid(_))));
    }
}

#[test]
fn only_allowed_tokens_are_sampled_also_under_a_constraint() {
    let mut session = session();
    assert_eq!(answer(&mut session, preferring(&[EOS, 5, 40, 7]).allowed_tokens([7, 40])).tokens, [40; 6]);
    let clash = answer(&mut session, saying("ab").allowed_tokens([5]));
    assert!(clash.tokens == [5] && matches!(clash.end, Some(Err(Error::Constraint(_)))));
    for bad in [&[][..], &[64]] {
        assert!(matches!(session.submit(saying("a").allowed_tokens(bad)), Err(Error::Invalid(_))));
    }
}

#[test]
fn nothing_ends_a_reply_before_its_minimum_but_a_complete_constraint() {
    let mut session = session();
    let mut tokens = |request: Request| answer(&mut session, request.min_tokens(3)).tokens;
    assert_eq!(tokens(preferring(&[EOS, 5])), [5, 5, 5, EOS]);
    assert_eq!(tokens(preferring(&[6, EOS, 5]).stop_tokens([6])), [5, 5, 5, 6]);
    assert_eq!(tokens(saying("a")), [5, EOS]);
    let stopped = answer(&mut session, preferring(&[5]).stop("a").min_tokens(3));
    assert_eq!((&*stopped.text, stopped.end), ("aaa", Some(Ok(Finish::Stop("a".into())))));
    assert!(matches!(session.submit(preferring(&[]).min_tokens(7)), Err(Error::Invalid(_))));
}

#[test]
fn control_tokens_are_spelled_only_on_request() {
    let text = |shown| {
        answer(&mut session(), Request::new([1]).constraint(Script(vec![5, 1, EOS])).control_text(shown)).text
    };
    assert_eq!([text(false), text(true)], ["a", "a<s>"]);
}

#[test]
fn generation_ends_when_the_context_is_full_and_a_longer_prompt_is_refused() {
    let mut session = session();
    let full = answer(&mut session, Request::new(random_prompt(0, 60)).ignore_end_of_text(true));
    assert_eq!((full.tokens.len(), full.end), (4, Some(Ok(Finish::ContextFull))));
    assert!(session.submit(Request::new(random_prompt(0, 64)).max_tokens(0)).is_ok());
    let refusal = session.submit(Request::new(random_prompt(0, 64)));
    assert!(matches!(refusal, Err(Error::PromptTooLong { tokens: 64, context: 64, .. })));
    for bad in [Request::new([]), Request::new([64]), Request::new([5]).stop("x".repeat(2000))] {
        assert!(matches!(session.submit(bad), Err(Error::Invalid(_))));
    }
}

#[test]
fn logprobs_are_the_models_own_for_prompt_and_answer_alike() {
    let mut session = session();
    let prompt = random_prompt(1, 40);
    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.repeat_penalty) = (5.0, 2.0);
    let request =
        Request::new(&prompt[..]).sampling(sampling).ignore_end_of_text(true).max_tokens(5).logprobs(3);
    let generated = answer(&mut session, request);

    // The prompt is in the cache now, but scoring it needs its logits again.
    let whole = [prompt, generated.tokens].concat();
    let scored =
        answer(&mut session, Request::new(&whole[..]).max_tokens(0).logprobs(3).prompt_logprobs(0).logits(0));
    let (positions, logprobs): (Vec<_>, Vec<_>) = scored.prompt_logprobs.into_iter().unzip();
    assert_eq!(positions, Vec::from_iter(1..45));
    assert_eq!(logprobs[39..], generated.logprobs);
    for ((position, logits), logprobs) in scored.logits.iter().zip(logprobs) {
        let expected =
            logits[whole[position + 1] as usize] - logits.iter().map(|x| x.exp()).sum::<f32>().ln();
        assert!((logprobs.chosen - expected).abs() < 1e-4 && logprobs.top.len() == 3);
    }
}

#[test]
fn a_failing_constraint_fails_its_request_alone() {
    let mut session = session();
    let failing = session.submit(Request::new([1]).constraint(Script(vec![5]))).unwrap();
    let healthy = session.submit(saying("fine")).unwrap();
    let answers = answers(&mut session);
    assert_eq!(answers[&failing].end, Some(Err(Error::Constraint("the script has ended".into()))));
    assert_eq!(answers[&healthy].text, "fine");
}

#[test]
fn nan_logits_fail_their_request_alone_and_spoil_no_page() {
    const POISON: usize = 40;
    let file = Gguf::open(fixture("llama")).unwrap();
    let mut tensors = file.tensors().to_vec();
    let table = tensors.iter_mut().find(|tensor| tensor.name == "token_embd.weight").unwrap();
    let mut values = table.to_f32();
    values[POISON * table.shape[1]] = f32::NAN;
    *table = Tensor::from_f32(&table.name, &table.shape[..], BlockType::F16, &values);
    let folder = tempfile::tempdir().unwrap();
    dacapo_gguf::write(folder.path().join("nan.gguf"), file.metadata(), &tensors).unwrap();

    let options = SessionOptions::new().context(48).sequences(2).all_logits(true);
    let mut session = open(folder.path().join("nan.gguf")).session(&options).unwrap();
    let broken = session.submit(Request::new([POISON as u32; 30]).logits(0)).unwrap();
    let healthy = session.submit(saying(&"a".repeat(40))).unwrap();
    let answers = answers(&mut session);
    assert_eq!((answers[&broken].tokens.len(), &answers[&broken].end), (0, &Some(Err(Error::NotANumber))));
    assert_eq!(answers[&healthy].end, Some(Ok(Finish::EndOfText)));
}
