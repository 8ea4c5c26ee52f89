//! A sum of products of `f32`, with no rounding until it is read.

/// The bits between one limb and the next.
const DIGIT: usize = 32;
/// The least product, of two least subnormals, is 2 to this power.
const LEAST: i32 = -298;

/// The exact sum of up to 2⁴⁷ products of `f32`: a fixed-point number that spans their whole range.
///
/// ```
/// let mut sum = residuum::reference::ExactSum::default();
/// for (a, b) in [(1e30, 1e30), (0.5, 3.0), (-1e30, 1e30)] {
///     sum.add_product(a, b);
/// }
/// assert_eq!(sum.to_f64(), 1.5);
/// ```
#[derive(Clone, Debug, Default)]
pub struct ExactSum {
    /// Limb `i` counts units of `2^(LEAST + DIGIT · i)`. Carries wait until the sum is read.
    limbs: [i128; 16],
    /// The sum of the products that are infinite or NaN.
    special: f64,
}

/// A finite float as `whole · 2^(shift − 149)`.
fn parts(x: f32) -> (i128, usize) {
    let (exponent, fraction) = (x.to_bits() >> 23 & 0xff, x.to_bits() & 0x7f_ffff);
    let whole = i128::from(if exponent == 0 { fraction } else { fraction | 1 << 23 });
    (if x < 0.0 { -whole } else { whole }, exponent.saturating_sub(1) as usize)
}

impl ExactSum {
    /// Adds `a · b`.
    pub fn add_product(&mut self, a: f32, b: f32) {
        if a.is_finite() && b.is_finite() {
            let ((a, i), (b, j)) = (parts(a), parts(b));
            self.limbs[(i + j) / DIGIT] += (a * b) << ((i + j) % DIGIT);
        } else {
            self.special += f64::from(a) * f64::from(b);
        }
    }

    /// The nearest `f64`, ties to even. Infinity and NaN come out as IEEE 754 has them.
    pub fn to_f64(&self) -> f64 {
        if !self.special.is_finite() {
            return self.special;
        }
        let sign = if self.digits(1).1 < 0 { -1 } else { 1 };
        let digits = self.digits(sign).0;
        let top = digits.iter().rposition(|&digit| digit != 0).unwrap_or(0);
        let low = top.saturating_sub(2);
        // Three digits hold over 64 bits, so their last can stand for all that lies below it.
        let leading = digits[low..=top].iter().rfold(0, |high, &d| high << DIGIT | u128::from(d));
        let sticky = u128::from(digits[..low].iter().any(|&digit| digit != 0));
        sign as f64 * libm::scalbn((leading | sticky) as f64, LEAST + (DIGIT * low) as i32)
    }

    /// `sign` times the sum in two's complement, and the carry out: −1 if that is negative.
    fn digits(&self, sign: i128) -> ([u32; 20], i128) {
        let mut carry = 0;
        let digits = std::array::from_fn(|i| {
            let total = carry + sign * self.limbs.get(i).unwrap_or(&0);
            carry = total >> DIGIT;
            total as u32
        });
        (digits, carry)
    }
}
