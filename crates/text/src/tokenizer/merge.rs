//! Byte-pair merging, ordered by a merge list or by SentencePiece's scores.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::vocab::{Spelling, Vocab};

const NONE: u32 = u32::MAX;

/// One way to make a token. Its place in the list is its rank.
pub(super) struct Rule {
    left_len: u32,
    /// An earlier rule that makes the same token.
    earlier: u32,
}

/// Which of two possible merges comes first.
pub(super) enum Order {
    /// Rules are chained by the token that they make, so loading costs one lookup for each.
    Rules { last_rule: Vec<u32>, rules: Vec<Rule> },
    /// Any two neighbours that spell a token merge, the highest score first.
    Scores(Vec<f32>),
}

impl Order {
    /// From entries of the form `left right`.
    pub fn from_merges(merges: &[&str], vocab: &Vocab, spelling: Spelling) -> Self {
        let mut last_rule = vec![NONE; vocab.len()];
        let mut rules = Vec::with_capacity(merges.len());
        let mut bytes = Vec::new();
        for (left, right) in merges.iter().filter_map(|merge| merge.split_once(' ')) {
            bytes.clear();
            spelling.append(left, &mut bytes);
            let left_len = bytes.len() as u32;
            spelling.append(right, &mut bytes);
            if let Some(id) = vocab.find(&bytes) {
                let earlier = std::mem::replace(&mut last_rule[id as usize], rules.len() as u32);
                rules.push(Rule { left_len, earlier });
            }
        }
        Self::Rules { last_rule, rules }
    }

    /// Lower ranks merge first.
    fn rank(&self, merged: u32, left_len: usize) -> Option<u32> {
        match self {
            Self::Rules { last_rule, rules } => {
                let mut rank = last_rule[merged as usize];
                while rules.get(rank as usize)?.left_len as usize != left_len {
                    rank = rules[rank as usize].earlier;
                }
                Some(rank)
            }
            Self::Scores(scores) => {
                // These integers fall as the float rises. Adding zero turns -0 into 0.
                let bits = (scores[merged as usize] + 0.0).to_bits();
                Some(if bits >> 31 == 1 { bits } else { !bits & (u32::MAX >> 1) })
            }
        }
    }
}

/// Merges words in O(n log n), reusing its buffers from one word to the next.
pub(super) struct Merger<'a> {
    vocab: &'a Vocab,
    order: &'a Order,
    /// For the symbol that starts at each byte, where it ends; 0 where none starts.
    end: Vec<usize>,
    previous: Vec<usize>,
    /// Rank, start and end of pairs that could merge. Stale entries are skipped when they surface.
    queue: BinaryHeap<Reverse<(u32, usize, usize)>>,
}

impl<'a> Merger<'a> {
    pub fn new(vocab: &'a Vocab, order: &'a Order) -> Self {
        Self { vocab, order, end: Vec::new(), previous: Vec::new(), queue: BinaryHeap::new() }
    }

    /// Merges `word`, whose first symbols have the given lengths, and yields the symbols that remain.
    pub fn merge(
        &mut self,
        word: &[u8],
        lengths: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = Range<usize>> {
        self.end.clear();
        self.end.resize(word.len() + 1, 0);
        self.previous.resize(word.len() + 1, 0);
        let mut start = 0;
        for length in lengths {
            self.link(word, start, start + length);
            start += length;
        }

        while let Some(Reverse((_, start, end))) = self.queue.pop() {
            let middle = self.end[start];
            if middle != 0 && self.end[middle] == end {
                self.end[middle] = 0;
                self.link(word, start, end);
                if end < word.len() {
                    self.offer(word, start);
                }
            }
        }

        let symbol = |start: usize| (self.end[start] != 0).then(|| start..self.end[start]);
        std::iter::successors(symbol(0), move |last| symbol(last.end))
    }

    /// Records a symbol and offers it to its left neighbour.
    fn link(&mut self, word: &[u8], start: usize, end: usize) {
        self.end[start] = end;
        self.previous[end] = start;
        if start > 0 {
            self.offer(word, self.previous[start]);
        }
    }

    /// Queues the symbol at `start` with the one after it, if the two can merge.
    fn offer(&mut self, word: &[u8], start: usize) {
        let middle = self.end[start];
        let end = self.end[middle];
        if let Some(rank) =
            self.vocab.find(&word[start..end]).and_then(|id| self.order.rank(id, middle - start))
        {
            self.queue.push(Reverse((rank, start, end)));
        }
    }
}
