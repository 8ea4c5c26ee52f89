//! Scoring many runs together, so that they share the unembedding's product.

use super::{fast::Guide, scorer::Scorer};
use crate::{
    Arithmetic, Model, Result,
    engine::{
        pass::{Finished, Unembedded, execute, map_logits_from, map_normed},
        run::{Activations, Run},
    },
    error::ensure,
    kernels::Kernels,
};

/// One row of the final stream that a scorer looks at.
pub(super) struct ScoredRow<'a> {
    /// Which of the sequences it belongs to.
    pub sequence: usize,
    pub scorer: &'a Scorer<'a>,
    pub tokens: &'a [u32],
    pub position: usize,
    pub stream: &'a [f32],
    /// The trace's row, if this one is to be unembedded in int8 as a change of that.
    pub unchanged: Option<Unembedded<'a>>,
}

/// For each row, `each` of that row as its scorer wants it: normalised, or as logits.
pub(super) fn map_scored<T: Send>(
    model: &Model,
    kernels: &Kernels,
    rows: &[ScoredRow],
    each: impl Fn(&ScoredRow, &[f32]) -> T + Sync,
) -> Vec<T> {
    let mut results = Vec::with_capacity(rows.len());
    let kind = |row: &ScoredRow| (row.scorer.skips_logits(), row.unchanged.is_some());
    for rows in rows.chunk_by(|a, b| kind(a) == kind(b)) {
        let unchanged: Option<Vec<_>> = rows.iter().map(|row| row.unchanged).collect();
        let streams: Vec<_> = rows.iter().map(|row| row.stream).collect();
        let each = |index: usize, values: &[f32]| each(&rows[index], values);
        results.extend(match rows[0].scorer.skips_logits() {
            true => map_normed(model, kernels, &streams, each),
            false => map_logits_from(model, kernels, &streams, unchanged.as_deref(), &each),
        });
    }
    results
}

/// Checks a run against its scorer, and has it read what that scores.
pub(super) fn to_be_scored<'a>(model: &Model, run: Run<'a>, scorer: &Scorer) -> Result<Run<'a>> {
    scorer.check(model, run.tokens)?;
    Ok(run.reading_only_final(scorer.positions()))
}

/// The figure of each finished run that came from [`to_be_scored`], and the rows that it unembedded.
pub(super) fn figures<'a, T>(
    model: &Model,
    kernels: &Kernels,
    batch: &'a [Finished<T>],
    scorer_of: impl Fn(&'a T) -> (&'a Scorer<'a>, Option<&'a Guide>),
) -> Vec<(f64, usize)> {
    let scored = |Finished { run, tag, tables, .. }: &'a Finished<T>| {
        let (scorer, guide) = scorer_of(tag);
        let first = scorer.positions[0];
        ScoredStream { scorer, tokens: run.tokens, stream: &tables[0], first, guide }
    };
    figures_of_streams(model, kernels, &batch.iter().map(scored).collect::<Vec<_>>())
}

/// A sequence's final stream from the position `first` on, and what scores it.
struct ScoredStream<'a> {
    scorer: &'a Scorer<'a>,
    tokens: &'a [u32],
    stream: &'a Activations,
    first: usize,
    guide: Option<&'a Guide>,
}

fn figures_of_streams(
    model: &Model,
    kernels: &Kernels,
    streams: &[ScoredStream],
) -> Vec<(f64, usize)> {
    let is_rounded = model.arithmetic() == Arithmetic::Int8;
    let mut rows = Vec::new();
    let mut known = Vec::new();
    for (sequence, &ScoredStream { scorer, tokens, stream, first, guide }) in
        streams.iter().enumerate()
    {
        for (index, &position) in scorer.positions.iter().enumerate() {
            let stream = &stream[position - first];
            // A row whose change has been skipped is the trace's, whose share the guide has.
            known.push(guide.and_then(|guide| guide.share_if_unchanged(index, stream)));
            if known[known.len() - 1].is_none() {
                let unchanged = guide.filter(|_| is_rounded).and_then(|it| it.unembedded(index));
                rows.push(ScoredRow { sequence, scorer, tokens, position, stream, unchanged });
            }
        }
    }
    let score = |row: &ScoredRow, values: &[f32]| {
        row.scorer.score(kernels, row.tokens, row.position, values)
    };
    let mut computed = map_scored(model, kernels, &rows, score).into_iter();
    let mut known = known.into_iter();
    let total = |ScoredStream { scorer, .. }: &ScoredStream| {
        let own: Vec<_> = known.by_ref().take(scorer.positions.len()).collect();
        let unembedded = own.iter().filter(|share| share.is_none() && !scorer.skips_logits());
        let shares = own.iter().filter_map(|share| share.or_else(|| computed.next()));
        (scorer.total(&shares.collect::<Vec<_>>()), unembedded.count())
    };
    streams.iter().map(total).collect()
}

impl Model {
    /// Scores many runs, each by its own scorer. Only what the scorers read is computed.
    ///
    /// # Errors
    /// As for [`run_all`](Self::run_all), and if a run's tokens are not those that its scorer needs.
    pub fn score_all<'a>(
        &self,
        runs: impl IntoIterator<Item = (Run<'a>, &'a Scorer<'a>)>,
    ) -> Result<Vec<f64>> {
        let runs =
            runs.into_iter().map(|(run, scorer)| Ok((to_be_scored(self, run, scorer)?, scorer)));
        let mut all = Vec::new();
        execute(
            self,
            runs,
            |kernels, batch| figures(self, kernels, &batch, |scorer| (scorer, None)),
            |(figure, _)| {
                all.push(figure);
                Ok(())
            },
        )?;
        Ok(all)
    }

    /// Scores sequences that have been run already, so that several metrics can share one pass.
    /// Each comes as its scorer, its tokens, and the whole of its [`Final`](crate::SiteKind::Final) site.
    ///
    /// # Errors
    /// If the tokens are not those that the scorer needs, or the table is not their stream.
    pub fn score_streams<'a>(
        &self,
        sequences: impl IntoIterator<Item = (&'a Scorer<'a>, &'a [u32], &'a Activations)>,
    ) -> Result<Vec<f64>> {
        let checked = |(scorer, tokens, stream): (&'a Scorer<'a>, &'a [u32], &'a Activations)| {
            self.check_tokens(tokens)?;
            scorer.check(self, tokens)?;
            let (len, width) = (tokens.len(), self.dims().d_model);
            ensure!(
                (stream.positions(), stream.width()) == (len, width),
                "the final stream of these tokens has {len} rows of {width} values"
            );
            Ok(ScoredStream { scorer, tokens, stream, first: 0, guide: None })
        };
        let streams = sequences.into_iter().map(checked).collect::<Result<Vec<_>>>()?;
        let figures = figures_of_streams(self, self.kernels(), &streams);
        Ok(figures.into_iter().map(|(figure, _)| figure).collect())
    }
}
