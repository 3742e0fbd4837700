//! Replaces some strings of bytes with others, in a text or in a stream that comes in pieces.

use memchr::memmem;

/// What to look for, and what to put in its place. Of two matches the earlier wins, and then the longer.
#[derive(Clone, Default)]
pub struct Substitutions(Vec<(Vec<u8>, Vec<u8>)>);

impl Substitutions {
    /// Adds a pair. One with nothing to look for is left out.
    pub fn add(&mut self, wanted: impl Into<Vec<u8>>, replacement: impl Into<Vec<u8>>) {
        let wanted = wanted.into();
        if !wanted.is_empty() {
            self.0.push((wanted, replacement.into()));
            self.0
                .sort_by_key(|(wanted, _)| std::cmp::Reverse(wanted.len()));
        }
    }

    /// Whether no text changes its length.
    pub fn keeps_length(&self) -> bool {
        (self.0.iter()).all(|(wanted, replacement)| wanted.len() == replacement.len())
    }

    /// Whether `lower_case` has anything to look for, in whatever case that is.
    pub fn matches_ignoring_case(&self, lower_case: &[u8]) -> bool {
        (self.0.iter())
            .any(|(wanted, _)| memmem::find(lower_case, &wanted.to_ascii_lowercase()).is_some())
    }

    /// Returns a whole text with every replacement made.
    pub fn apply(&self, text: &[u8]) -> Vec<u8> {
        self.replace_until(text, |_| text.len()).0
    }

    /// Returns the start of `text` with its replacements made, and the rest, which more text could turn into a match.
    pub fn apply_to_start<'a>(&self, text: &'a [u8]) -> (Vec<u8>, &'a [u8]) {
        let longest = self.0.first().map_or(0, |(wanted, _)| wanted.len());
        let could_match = |rest: &[u8]| {
            (self.0.iter()).any(|(wanted, _)| wanted.len() > rest.len() && wanted.starts_with(rest))
        };
        self.replace_until(text, |position| {
            let mut starts = position.max(text.len().saturating_sub(longest))..text.len();
            starts
                .find(|start| could_match(&text[*start..]))
                .unwrap_or(text.len())
        })
    }

    /// Makes the replacements that start before the limit, which `limit_from` gives for the position reached so far.
    fn replace_until<'a>(
        &self,
        text: &'a [u8],
        limit_from: impl Fn(usize) -> usize,
    ) -> (Vec<u8>, &'a [u8]) {
        let find = |wanted: &[u8], from: usize| Some(from + memmem::find(&text[from..], wanted)?);
        // Each pair's next match is kept, so that the text is searched once for each.
        let mut matches: Vec<_> = self.0.iter().map(|pair| (find(&pair.0, 0), pair)).collect();
        let mut output = Vec::with_capacity(text.len());
        let (mut position, mut limit) = (0, limit_from(0));
        while let Some((start, (wanted, replacement))) = (matches.iter())
            .filter_map(|(start, pair)| Some(((*start)?, *pair)))
            .min_by_key(|(start, _)| *start)
            .filter(|(start, _)| *start < limit)
        {
            output.extend_from_slice(&text[position..start]);
            output.extend_from_slice(replacement);
            position = start + wanted.len();
            if position > limit {
                limit = limit_from(position);
            }
            for (start, (wanted, _)) in &mut matches {
                if start.is_some_and(|start| start < position) {
                    *start = find(wanted, position);
                }
            }
        }
        output.extend_from_slice(&text[position..limit]);
        (output, &text[limit..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_could_begin_a_match_is_held_back() {
        let mut substitutions = Substitutions::default();
        substitutions.add("key", "1");
        substitutions.add("keyring", "2");
        assert_eq!(substitutions.apply(b"keyring key"), b"2 1");
        assert_eq!(
            substitutions.apply_to_start(b"key ke"),
            (b"1 ".to_vec(), &b"ke"[..])
        );
        assert_eq!(
            substitutions.apply_to_start(b"key\n\n"),
            (b"1\n\n".to_vec(), &b""[..])
        );
    }
}
