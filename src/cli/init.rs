//! `init`.

use super::Outcome;
use super::output::Output;
use crate::Error;

const TEMPLATE: &str = include_str!("../../config/template.toml");
const DEFAULTS: &str = include_str!("../../config/default.toml");

/// Each preset's name and text.
const PRESETS: &[(&str, &str)] = &[
    // One line for each shop's file in `config/`.
    ("crmeb", include_str!("../../config/crmeb.toml")),
    ("crmeb-auto-confirm", include_str!("../../config/crmeb-auto-confirm.toml")),
    ("gulimall", include_str!("../../config/gulimall.toml")),
    ("litemall", include_str!("../../config/litemall.toml")),
    ("litemall-auto-confirm", include_str!("../../config/litemall-auto-confirm.toml")),
    ("mall", include_str!("../../config/mall.toml")),
    ("newbee-mall-plus", include_str!("../../config/newbee-mall-plus.toml")),
    ("ruoyi-vue-pro", include_str!("../../config/ruoyi-vue-pro.toml")),
    ("ruoyi-vue-pro-auto-confirm", include_str!("../../config/ruoyi-vue-pro-auto-confirm.toml")),
];

#[derive(clap::Args)]
pub struct Args {
    /// Print this shop's preset instead of the template
    #[arg(long, value_name = "NAME", long_help = format!("Print this shop's preset instead of the template: {}", list_presets()))]
    preset: Option<String>,
    /// Print every setting with its default and its meaning
    #[arg(long, conflicts_with = "preset")]
    defaults: bool,
}

pub fn run(output: Output, args: &Args) -> Outcome {
    let text = args.preset.as_deref().map_or(Ok(if args.defaults { DEFAULTS } else { TEMPLATE }), find_preset)?;
    output.print_report(&serde_json::json!({ "config": text }), text.lines().map(str::to_owned))?;
    Ok(true)
}

fn find_preset(name: &str) -> crate::Result<&'static str> {
    let preset = PRESETS.iter().find(|(preset_name, _)| preset_name.eq_ignore_ascii_case(name));
    let make_error = || Error::Input(format!("--preset: {name:?} is unknown. The presets are {}", list_presets()));
    preset.map(|(_, text)| *text).ok_or_else(make_error)
}

fn list_presets() -> String {
    PRESETS.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
}
