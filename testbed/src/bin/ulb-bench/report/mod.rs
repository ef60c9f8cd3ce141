//! The results, as plain tables and targets. The Markdown, the plot and the manual all come from these.

mod conditions;
mod manual;
mod markdown;
mod plot;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::conditions::Conditions;
pub use self::markdown::figure;

const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    version: u32,
    sections: Vec<Section>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Section {
    pub part: String,
    pub conditions: Conditions,
    #[serde(flatten)]
    pub findings: Findings,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Findings {
    pub tables: Vec<Table>,
    pub targets: Vec<Target>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Table {
    title: String,
    columns: Vec<String>,
    /// Each cell is a text or a number.
    rows: Vec<Vec<Value>>,
    plot: Option<Bars>,
}

/// A bar for each row.
#[derive(Clone, Serialize, Deserialize)]
struct Bars {
    /// How many of the first columns name it.
    labels: usize,
    column: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Target {
    figure: String,
    /// `None` if it is not a number.
    measured: Option<f64>,
    #[serde(flatten)]
    bound: Bound,
    /// The share of packets that ulb lost, in percent, if that is clearly more than its peer lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lost_percent: Option<f64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

/// A table's row, of texts and numbers.
#[macro_export]
macro_rules! row {
    ($($cell:expr),+) => { vec![$(serde_json::Value::from($cell)),+] };
}

impl Table {
    pub fn new(title: &str, columns: &[&str]) -> Self {
        let columns = columns.iter().map(|&column| column.to_owned()).collect();
        Self { title: title.to_owned(), columns, rows: Vec::new(), plot: None }
    }

    pub fn push(&mut self, row: Vec<Value>) {
        assert_eq!(row.len(), self.columns.len(), "a row of {:?}", self.title);
        self.rows.push(row);
    }

    /// Has the plot show a column, with bars named by the first `labels` columns.
    pub fn plotting(self, labels: usize, column: &str) -> Self {
        let column = self.columns.iter().position(|name| name == column).expect("the table has that column");
        Self { plot: Some(Bars { labels, column }), ..self }
    }
}

impl Target {
    pub fn at_most(figure: &str, measured: f64, at_most: f64) -> Self {
        Self::new(figure, measured, Bound::AtMost(at_most))
    }

    pub fn at_least(figure: &str, measured: f64, at_least: f64) -> Self {
        Self::new(figure, measured, Bound::AtLeast(at_least))
    }

    fn new(figure: &str, measured: f64, bound: Bound) -> Self {
        let measured = measured.is_finite().then_some(measured);
        Self { figure: figure.to_owned(), measured, bound, lost_percent: None }
    }

    /// A lost packet costs little, so a cost meets no target if ulb lost more than its peer.
    pub fn unless_lossy(self, [own, peers]: [f64; 2]) -> Self {
        const TOLERATED_POINTS: f64 = 1.0;
        Self { lost_percent: (own > peers + TOLERATED_POINTS).then_some(own), ..self }
    }

    /// A negative cost says that the baseline was noisy, and meets nothing.
    fn is_met(&self) -> bool {
        let range = match self.bound {
            Bound::AtMost(most) => 0.0..=most,
            Bound::AtLeast(least) => least..=f64::INFINITY,
        };
        self.lost_percent.is_none() && self.measured.is_some_and(|measured| range.contains(&measured))
    }
}

impl Report {
    pub fn new() -> Self {
        Self { version: VERSION, sections: Vec::new() }
    }

    /// The section replaces an earlier one of the same part.
    pub fn add(&mut self, section: Section) {
        match self.sections.iter_mut().find(|known| known.part == section.part) {
            Some(known) => *known = section,
            None => self.sections.push(section),
        }
    }

    pub fn read(file: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let json: Value = serde_json::from_slice(&fs::read(file)?)?;
            ensure!(json["version"] == VERSION, "its version is {}, not {VERSION}", json["version"]);
            Ok(serde_json::from_value(json)?)
        };
        read().with_context(|| format!("read the results in {}", file.display()))
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder).with_context(|| format!("make {}", folder.display()))?;
        fs::write(folder.join("results.md"), self.markdown())?;
        self.save_data(&folder.join("results"))
    }

    fn save_data(&self, stem: &Path) -> Result<()> {
        fs::write(stem.with_extension("json"), serde_json::to_string_pretty(self)? + "\n")?;
        Ok(fs::write(stem.with_extension("svg"), self.svg())?)
    }
}
