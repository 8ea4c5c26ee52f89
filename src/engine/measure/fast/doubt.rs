//! How far off a figure may be, as far as its own runs can tell.
//!
//! The constants were fitted to the true errors of some 800 sweeps, of trained models and of random
//! ones, so that the worst cell of any was off by 1.6% of the largest effect. They are no proof, which
//! is why `search.rs` also checks a sample.

use super::attempt::Account;

/// One cell's account, as sizes that go with its mean over the task.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Doubt {
    pub skipped: f64,
    pub rounded: f64,
    /// How far its effect is from the first-order estimate. The further, the less the gradient holds.
    pub bend: f64,
}

/// The correlation between the errors of a task's examples: 1 for copies of one prompt.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Likeness(f64);

impl Likeness {
    /// Errors cannot be seen, but effects can. An error is of second order in a change, so it is taken
    /// to correlate as the square of the median cell's effects does.
    pub fn of(accounts: &[Account]) -> Self {
        let correlation = |account: &Account| {
            let [count, sum, squares] = account.moments;
            Some((sum * sum / squares - 1.0) / (count - 1.0))
                .filter(|r| count > 1.0 && r.is_finite())
        };
        let mut all: Vec<f64> = accounts.iter().filter_map(correlation).collect();
        all.sort_by(f64::total_cmp);
        Self(all.get(all.len() / 2).map_or(0.0, |median| median.clamp(0.0, 1.0).powi(2)))
    }

    /// How many independent examples the errors of some cancel like, in their mean. Those of many
    /// always have something in common, so the gain levels off.
    pub fn independent(self, examples: usize) -> f64 {
        let examples = examples as f64;
        (examples / (1.0 + (examples - 1.0) * self.0)).min((8.0 * examples).sqrt()).min(32.0)
    }
}

impl Doubt {
    /// From the runs on `measured` examples, for a mean over some `independent` ones.
    pub fn new(account: &Account, measured: usize, independent: f64) -> Self {
        let of_mean = |squares: f64| (squares / measured as f64 / independent).sqrt();
        Self {
            skipped: of_mean(account.skipped),
            rounded: of_mean(account.rounded),
            bend: (account.bend / measured as f64).abs(),
        }
    }

    /// For a cell that was run: above 1, it has skipped too much. `leniency` is 1 or more, and lets a
    /// cell that came out close to its estimate skip more.
    pub fn risk_of_skipping(&self, largest: f64, leniency: f64) -> f64 {
        let bend = self.bend / largest + 0.0064 / leniency;
        libm::pow(self.skipped / largest, 0.63) * libm::pow(bend, 0.37) / 0.0024
    }

    /// Above 1, int8 is too coarse. Its error is typically 1.5% of the rows' size.
    pub fn risk_of_rounding(&self, largest: f64) -> f64 {
        self.rounded / (0.22 * largest)
    }

    /// Given a cell's estimate, the threshold that it probably needs. The larger its change, the
    /// further from linear it is.
    pub fn first_threshold(&self, largest: f64, independent: f64) -> f64 {
        let for_one_example = 1.7e-4 * largest / libm::pow(1.0 + self.skipped / largest, 1.5);
        for_one_example * independent.sqrt().sqrt()
    }

    /// Given a cell's estimate, the share of its multiplications that it typically does at a threshold.
    pub fn likely_share(&self, threshold: f64, independent: f64) -> f64 {
        let of_one_example = self.skipped * independent.sqrt();
        1.0 / (1.0 + 100.0 * libm::pow(threshold / of_one_example, 0.7))
    }
}
