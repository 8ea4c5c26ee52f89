//! What is known of one point's errors, and whether rounding explains them.
//!
//! There are three tests. One looks for any value that is far off. The next looks at the typical
//! position, which chance moves much less, and so needs less of a margin. The last looks for a
//! factor that all positions share: rounding goes up as often as down, and a wrong constant does not.

use super::given::is_masked;

/// How many times the noise's largest effect an error may be.
const MARGIN: f64 = 6.0;
/// The same for the root mean square of the errors, at the median position.
const TYPICAL_MARGIN: f64 = 2.5;
/// Positions share some of their rounding, so no more than this many count as independent.
const INDEPENDENT: usize = 16;
/// Most ties go the right way, so among this many positions those that do not leave the median alone.
const OUTVOTING: usize = 8;

/// How one row differs from the plain model's.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Difference {
    /// The largest magnitude, which is NaN if any value is.
    pub largest: f64,
    pub mean_square: f64,
    /// The part that is a multiple of the plain model's row, as that multiple.
    pub slope: f64,
}

impl Difference {
    pub fn between(row: &[f64], plain: &[f64]) -> Self {
        // Several sums run side by side, so that none waits for its last addition.
        let mut sums = [[0.0; 8]; 4];
        for (row, plain) in row.chunks(8).zip(plain.chunks(8)) {
            for (lane, (&x, &plain)) in row.iter().zip(plain).enumerate() {
                let is_mask = plain == f64::NEG_INFINITY && is_masked(x);
                let (error, plain) = if is_mask { (0.0, 0.0) } else { (x - plain, plain) };
                sums[0][lane] = error.abs().max(sums[0][lane]);
                sums[1][lane] += error * error;
                sums[2][lane] += error * plain;
                sums[3][lane] += plain * plain;
            }
        }
        let [_, squares, along, size] = sums.map(|lanes| lanes.iter().sum::<f64>());
        Self {
            largest: if squares.is_nan() { f64::NAN } else { largest(sums[0]) },
            mean_square: squares / row.len() as f64,
            slope: if size > 0.0 { along / size } else { 0.0 },
        }
    }
}

/// One position of a point.
#[derive(Clone, Debug)]
pub(super) struct Row {
    pub position: usize,
    /// The root mean square of the plain model's values.
    pub size: f64,
    /// The dump, against the plain model that follows it.
    pub own: Difference,
    /// The largest effect of the noise in any run, and the sums over the runs of its mean square
    /// and of its slope's square.
    pub noise: Difference,
    /// Whether rounding could have chosen another expert here, which may change any value.
    pub is_tied: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Evidence {
    pub rows: Vec<Row>,
    /// For each noisy run, the sum of its rows' slopes.
    pub noise_slopes: Vec<f64>,
    /// The factor that rounding may put on every position alike.
    pub bias: f64,
    /// How many different tokens the prompt has. Equal tokens may be rounded equally.
    pub variety: usize,
}

/// The result of one test.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Finding {
    pub error: f64,
    pub allowance: f64,
    pub position: usize,
}

impl Finding {
    /// Above 1, the test has failed.
    pub fn ratio(&self) -> f64 {
        if self.error.is_finite() { self.error / self.allowance } else { f64::INFINITY }
    }

    pub fn fails(&self) -> bool {
        self.ratio() > 1.0
    }
}

const LEAST: f64 = f32::MIN_POSITIVE as f64;

impl Evidence {
    pub fn add_noise(&mut self, run: usize, position: usize, noise: Difference) {
        let index = self.rows.partition_point(|row| row.position < position);
        let sums = &mut self.rows[index].noise;
        sums.largest = sums.largest.max(noise.largest);
        sums.mean_square += noise.mean_square;
        sums.slope += noise.slope * noise.slope;
        self.noise_slopes.resize(self.noise_slopes.len().max(run + 1), 0.0);
        self.noise_slopes[run] += noise.slope;
    }

    fn runs(&self) -> f64 {
        self.noise_slopes.len() as f64
    }

    /// The first test, at each position.
    pub fn each_position(&self) -> impl Iterator<Item = Finding> {
        // A position whose noise happened to cancel gets the typical position's.
        let typical = median(self.rows.iter().map(|row| row.noise.largest / (row.size + LEAST)));
        self.rows.iter().map(move |row| Finding {
            error: row.own.largest,
            allowance: match row.is_tied {
                true => f64::INFINITY,
                false => MARGIN * row.noise.largest.max(typical * row.size) + LEAST,
            },
            position: row.position,
        })
    }

    fn typical_allowance(&self, row: &Row) -> f64 {
        if row.is_tied && self.rows.len() < OUTVOTING {
            return f64::INFINITY;
        }
        // The fewer the positions, the more chance moves their median.
        let margin = TYPICAL_MARGIN.max(MARGIN / (self.rows.len() as f64).sqrt());
        margin * (row.noise.mean_square / self.runs()).sqrt() + LEAST
    }

    /// The second test.
    pub fn typical_position(&self) -> Finding {
        let mut all = Vec::from_iter(self.rows.iter().map(|row| Finding {
            error: row.own.mean_square.sqrt(),
            allowance: self.typical_allowance(row),
            position: row.position,
        }));
        all.sort_by(|a, b| a.ratio().total_cmp(&b.ratio()));
        all.get(all.len().saturating_sub(1) / 2).copied().unwrap_or_default()
    }

    /// The mean of the positions' slopes.
    pub fn slope(&self) -> f64 {
        self.untied().map(|row| row.own.slope).sum::<f64>() / self.untied().count().max(1) as f64
    }

    fn untied(&self) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(|row| !row.is_tied)
    }

    /// The third test, in the units of the typical position's values.
    fn common_factor(&self) -> Finding {
        let count = self.rows.len() as f64;
        let independent = self.untied().count().min(self.variety).clamp(1, INDEPENDENT) as f64;
        let of_one = self.rows.iter().map(|row| row.noise.slope).sum::<f64>() / count;
        let of_mean = self.noise_slopes.iter().map(|sum| (sum / count).powi(2)).sum::<f64>();
        let deviation = (of_mean.max(of_one / independent) / self.runs()).sqrt();
        let size = median(self.rows.iter().map(|row| row.size));
        let slope = self.slope();
        let first = self.untied().find(|row| row.own.slope / slope > 0.5);
        Finding {
            error: slope.abs() * size,
            allowance: (self.bias + MARGIN * deviation) * size + LEAST,
            position: first.or(self.rows.first()).map_or(0, |row| row.position),
        }
    }

    /// The first test that fails. If none does, the first test at its worst position.
    pub fn finding(&self) -> Finding {
        let worst = self.each_position().max_by(|a, b| a.ratio().total_cmp(&b.ratio()));
        let tests = [worst.unwrap_or_default(), self.typical_position(), self.common_factor()];
        tests.into_iter().find(Finding::fails).unwrap_or(tests[0])
    }

    /// The first position at which the fault shows.
    pub fn first_position(&self) -> usize {
        let times = if self.typical_position().fails() { 1.0 } else { 2.0 };
        let is_off = |(row, test): &(&Row, Finding)| {
            let error = row.own.mean_square.sqrt();
            test.fails() || !row.is_tied && error > times * self.typical_allowance(row)
        };
        let first = self.rows.iter().zip(self.each_position()).find(is_off);
        first.map_or(usize::MAX, |(row, _)| row.position).min(self.finding().position)
    }

    /// The smallest error that the second test would find, as a part of the point's values.
    pub fn resolution(&self) -> f64 {
        let rows = self.rows.iter().filter(|row| row.size > 0.0);
        median(rows.map(|row| self.typical_allowance(row) / row.size))
    }
}

/// Whether noise that moved a router's logits by so much could change the experts that it chooses.
pub(super) fn is_tied(logits: &[f64], chosen: usize, noise: Difference) -> bool {
    let mut ranked = logits.to_vec();
    ranked.sort_by(|a, b| b.total_cmp(a));
    ranked.get(chosen).is_some_and(|next| ranked[chosen - 1] - next < MARGIN / 2.0 * noise.largest)
}

/// The root mean square of the values that are not masks.
pub(super) fn size(row: &[f64]) -> f64 {
    let squares = row.iter().map(|&x| if x == f64::NEG_INFINITY { 0.0 } else { x * x });
    (squares.sum::<f64>() / row.len() as f64).sqrt()
}

pub(super) fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

/// The largest magnitude, which is NaN if any value is.
pub(super) fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(f64::abs).max_by(f64::total_cmp).unwrap_or(0.0)
}
