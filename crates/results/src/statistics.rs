//! Confidence intervals for proportions. They are computed in SQL, so that any SQLite client sees them.

/// The normal quantile for 95% confidence.
pub(crate) const Z_95: f64 = 1.959_963_984_540_054;

/// The number of faults that keeps every 95% confidence interval within ±`margin`, whatever the proportion is.
pub fn faults_for_margin(margin: f64) -> u64 {
    (Z_95 * Z_95 / (4.0 * margin * margin)).ceil() as u64
}

/// Builds three SQL columns: the proportion `hits / total`, and the low and high ends of its 95% interval.
pub(crate) fn proportion_columns(name: &str, suffix: &str, hits: &str, total: &str) -> String {
    let [low, high] = wilson_interval_sql(hits, total);
    format!("1.0 * ({hits}) / nullif({total}, 0) AS {name}{suffix}, {low} AS {name}_low, {high} AS {name}_high")
}

/// Builds SQL for both ends of Wilson's score interval, which unlike the normal approximation suits rare outcomes.
fn wilson_interval_sql(hits: &str, total: &str) -> [String; 2] {
    let (hits, total) = (format!("(1.0 * ({hits}))"), format!("nullif({total}, 0)"));
    let square = Z_95 * Z_95;
    let end = |sign| {
        format!(
            "({hits} + {square} / 2 {sign} {Z_95} * sqrt({hits} * ({total} - {hits}) / {total} + {square} / 4)) \
             / ({total} + {square})"
        )
    };
    // Rounding must not put a share of exactly 0 or 1 outside its own interval.
    [format!("iif({hits} / {total} = 0, 0.0, {})", end('-')), format!("iif({hits} / {total} = 1, 1.0, {})", end('+'))]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends(hits: u32, total: u32) -> [Option<f64>; 2] {
        let connection = crate::sqlite::open_in_memory().unwrap();
        wilson_interval_sql(&hits.to_string(), &total.to_string())
            .map(|end| connection.query_row(&format!("SELECT {end}"), [], |row| row.get(0)).unwrap())
    }

    #[test]
    fn one_percent_needs_9604_faults() {
        assert_eq!(faults_for_margin(0.01), 9604);
    }

    /// Wilson's interval is defined as the shares from which the observed one is `Z` standard errors away.
    #[test]
    fn each_end_is_as_far_from_the_share_as_the_confidence_allows() {
        for (hits, total) in [(1, 29), (15, 148), (81, 263), (999, 1000)] {
            let share = f64::from(hits) / f64::from(total);
            for (end, sign) in ends(hits, total).into_iter().flatten().zip([1.0, -1.0]) {
                let error = (end * (1.0 - end) / f64::from(total)).sqrt();
                assert!(((share - end) / error - sign * Z_95).abs() < 1e-9, "{hits} of {total}");
            }
        }
    }

    #[test]
    fn none_and_all_stay_inside_and_nothing_has_no_interval() {
        assert!(matches!(ends(0, 20), [Some(0.0), Some(0.16..0.17)]));
        assert!(matches!(ends(20, 20), [Some(0.83..0.84), Some(1.0)]));
        assert_eq!(ends(0, 0), [None, None]);
    }
}
