//! Saves results, and reads them again.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{RunGroup, hdr, page};
use crate::bench::outcome::Interval;
use crate::bench::{Measurement, Run, Workload, histogram};

const RESULTS_BYTES_MAX: u64 = 256 << 20;
/// The most that a label, or a workload's name, takes of a file's name.
const NAME_BYTES_MAX: usize = 64;

/// The files that one `kerolox bench --out` writes. Their names share a stem that no earlier command has used in the
/// directory.
pub struct OutputFiles {
    /// The path of every file, up to its ending.
    stem: PathBuf,
    results: File,
    is_empty: bool,
}

impl OutputFiles {
    pub fn create(directory: &Path, workload: &Workload) -> Result<OutputFiles> {
        let advice = || format!("cannot write in {}: give --out another folder", directory.display());
        fs::create_dir_all(directory).with_context(advice)?;
        let parts: Vec<_> =
            [&workload.label, &workload.name].into_iter().flatten().map(|it| file_safe(it)).collect();
        let first = if parts.is_empty() { "bench".to_owned() } else { parts.join("-") };
        let mut stem = directory.join(&first);
        let mut attempt = 1;
        let results = loop {
            match File::create_new(stem.with_added_extension("json")) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => attempt += 1,
                results => break results.with_context(advice)?,
            }
            stem = directory.join(format!("{first}-{attempt}"));
        };
        Ok(OutputFiles { stem, results, is_empty: true })
    }

    /// Appends to the JSON, and writes the run's histograms.
    pub fn add(&mut self, measured: &Measurement, repeat: u32) -> Result<()> {
        let run = &measured.run;
        let line = serde_json::to_string(run)? + "\n";
        self.results.write_all(line.as_bytes()).with_context(|| cannot_write(&self.path("json")))?;
        self.is_empty = false;
        let rate = run.params.rate.map_or("closed".into(), |rate| rate.to_string());
        let kind = if measured.end_to_end.is_some() { "send".into() } else { run.params.mode.name() };
        let save = |kind: &str, encoded: &str, intervals: &[Interval]| {
            let name = format!("{kind}-{rate}-{repeat}");
            let total = histogram::sum([encoded])?;
            write(&self.path(&format!("{name}.hgrm")), |out| hdr::write_percentiles(out, &total))?;
            write(&self.path(&format!("{name}.hlog")), |out| hdr::write_log(out, run.started_ms, intervals))
        };
        save(&kind, &run.latency.histogram, &measured.latency)?;
        if let (Some(detail), Some(intervals)) = (&run.end_to_end, &measured.end_to_end) {
            save("end-to-end", &detail.histogram, intervals)?;
        }
        Ok(())
    }

    pub fn path(&self, ending: &str) -> PathBuf {
        self.stem.with_added_extension(ending)
    }
}

/// A command that measured nothing leaves nothing.
impl Drop for OutputFiles {
    fn drop(&mut self) {
        if self.is_empty {
            let _ = fs::remove_file(self.path("json"));
        }
    }
}

pub fn write_page(path: &Path, groups: &[RunGroup]) -> Result<()> {
    write(path, |out| out.write_all(page::render(groups).as_bytes()))
}

/// Reads saved runs, one on each line or indented by a tool. A run with no label gets the file's name.
pub fn read_runs(path: &Path) -> Result<Vec<Run>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(RESULTS_BYTES_MAX + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= RESULTS_BYTES_MAX, "{} is over 256MiB: split it", path.display());
    let mut runs = parse(&bytes).with_context(|| {
        format!("{} is not what `kerolox bench` writes with --json or --out", path.display())
    })?;
    for run in &mut runs {
        run.params.label.get_or_insert_with(|| path.file_stem().unwrap_or_default().to_string_lossy().into());
    }
    Ok(runs)
}

fn parse(bytes: &[u8]) -> Result<Vec<Run>> {
    let json = serde_json::Deserializer::from_slice(bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes));
    let runs: Vec<Run> = json.into_iter().collect::<Result<_, _>>()?;
    ensure!(!runs.is_empty(), "it is empty");
    // This only checks that every histogram can be decoded.
    let details = runs.iter().flat_map(|run| [&run.latency].into_iter().chain(&run.end_to_end));
    histogram::sum(details.map(|detail| detail.histogram.as_str()))?;
    Ok(runs)
}

fn write(path: &Path, fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(File::create(path).with_context(|| cannot_write(path))?);
    fill(&mut out).and_then(|()| out.flush()).with_context(|| cannot_write(path))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Keeps the text's letters and digits, in any script, with a `-` for each stretch of anything else.
fn file_safe(text: &str) -> String {
    let words: Vec<_> =
        text.split(|it: char| !it.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let name = words.join("-");
    if name.is_empty() { "run".into() } else { name[..name.floor_char_boundary(NAME_BYTES_MAX)].into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_label_makes_a_path_a_flag_or_a_hidden_file() {
        let names = ["../../etc/x", "--out $(id)\n", "RocketMQ 5.5.0", "同步", ".."].map(file_safe);
        assert_eq!(names, ["etc-x", "out-id", "RocketMQ-5-5-0", "同步", "run"]);
        assert_eq!(file_safe(&"同".repeat(100)).len(), 63);
    }
}
