//! Stop strings: text is held back for as long as it could be the start of one.

pub struct StopFilter {
    stops: Vec<String>,
    withheld: String,
}

impl StopFilter {
    /// `stops` must not be empty strings.
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, withheld: String::new() }
    }

    /// The text that is now safe to show, and the stop string that ends it, if one does. Without
    /// `may_stop`, stop strings that end within `text` are ordinary text.
    pub fn push(&mut self, text: &str, may_stop: bool) -> (String, Option<String>) {
        let seen = self.withheld.len();
        self.withheld.push_str(text);
        let text = &self.withheld;
        // The one that is complete first wins, so that it does not matter how the text is cut.
        let found = self.stops.iter().filter(|_| may_stop).filter_map(|stop| {
            let from = text.ceil_char_boundary((seen + 1).saturating_sub(stop.len()));
            text[from..].find(stop).map(|at| (from + at + stop.len(), from + at, stop))
        });
        if let Some((_, at, stop)) = found.min() {
            self.withheld.truncate(at);
            return (std::mem::take(&mut self.withheld), Some(stop.clone()));
        }
        let could_start_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[at..]));
        let safe = text.char_indices().map(|(at, _)| at).find(could_start_stop).unwrap_or(text.len());
        (self.withheld.drain(..safe).collect(), None)
    }

    /// What was held back for a stop string that never came.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.withheld)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_ends_before_the_first_complete_stop_however_it_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut word = |max_len| -> String {
            (0..random.usize(1..=max_len)).map(|_| ['a', 'b', 'é', '\n'][random.usize(..4)]).collect()
        };
        let mut stopped = 0;
        for _ in 0..2000 {
            let stops = vec![word(5), word(5)];
            let pieces = [word(3), word(3), word(3), word(3)];
            let whole = pieces.concat();
            let prefixes = (0..=whole.len()).filter_map(|end| whole.get(..end));
            let mut cuts = prefixes.map(|text| stops.iter().filter_map(|stop| text.strip_suffix(stop)).min());
            let expected = cuts.find_map(|cut| cut);

            let mut filter = StopFilter::new(stops.clone());
            let mut shown = String::new();
            let stop = pieces.iter().find_map(|piece| {
                let (text, stop) = filter.push(piece, true);
                shown += &text;
                stop
            });
            shown += &filter.finish();
            assert_eq!(shown, expected.unwrap_or(&whole), "{pieces:?} with {stops:?}");
            assert_eq!(stop.is_some(), expected.is_some());
            stopped += usize::from(stop.is_some());
        }
        assert!((200..1800).contains(&stopped));
    }

    #[test]
    fn a_stop_that_came_too_early_is_text_and_one_that_ends_in_time_counts() {
        let mut filter = StopFilter::new(vec!["b".into(), "abc".into()]);
        assert_eq!(filter.push("xab", false), ("x".into(), None));
        assert_eq!(filter.push("a", true), ("ab".into(), None));
        assert_eq!(filter.push("b", false), (String::new(), None));
        assert_eq!(filter.push("c", true), (String::new(), Some("abc".into())));
    }

    #[test]
    fn only_a_possible_start_is_held_back() {
        let mut filter = StopFilter::new(vec!["</s>".into()]);
        assert_eq!(filter.push("a </", true), ("a ".into(), None));
        assert_eq!(filter.push("b> <", true), ("</b> ".into(), None));
        assert_eq!(filter.finish(), "<");
    }
}
