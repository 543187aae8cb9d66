//! `tenon-run`: a network file on a point cloud.

mod cloud;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use npyz::WriterBuilder;
use tenon_core::cpu::Floats;
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device, Exec};
use tenon_cuda::Limits;
use tenon_network::run::{DEFAULT_MARGIN, Input, Network};
use tenon_runtime::{Array, Context, Queue};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "usage: tenon-run FILE CLOUD [--indices FILE] [--columns N] [--device cpu|gpu] \
[--dtype float32|float16|bfloat16] [--out FOLDER] [--layers]

Runs a network file on a cloud, and writes each output to FOLDER (by default the current one) as <name>.npy in float32, with
<name>.indices.npy for a sparse one. CLOUD is a .npy array, or a .bin of float32 rows with --columns values each, by default
the network's. Columns after the network's are ignored. With --indices, a .npy array, CLOUD holds voxels' features.
--layers prints each layer's shape and time. The device is by default the GPU, if there is one.";

struct Options {
    network: PathBuf,
    cloud: PathBuf,
    indices: Option<PathBuf>,
    columns: Option<usize>,
    device: Option<Device>,
    dtype: Option<DType>,
    out: PathBuf,
    layers: bool,
}

fn options(mut given: pico_args::Arguments) -> Result<Options> {
    let device = given.opt_value_from_fn("--device", |name| match name {
        "cpu" => Ok(Device::Cpu),
        "gpu" | "cuda" => Ok(Device::Cuda(0)),
        _ => Err("--device must be cpu or gpu"),
    })?;
    let dtype = given.opt_value_from_fn("--dtype", |name| {
        DType::FLOATS
            .into_iter()
            .find(|it| it.to_string() == name)
            .ok_or("--dtype must be float32, float16 or bfloat16")
    })?;
    let (indices, columns) = (given.opt_value_from_str("--indices")?, given.opt_value_from_str("--columns")?);
    let (out, layers) = (given.opt_value_from_str("--out")?.unwrap_or(".".into()), given.contains("--layers"));
    let [network, cloud] = <[_; 2]>::try_from(given.finish()).map_err(|_| USAGE)?.map(PathBuf::from);
    Ok(Options { network, cloud, indices, columns, device, dtype, out, layers })
}

fn run(options: &Options) -> Result<()> {
    let graph = tenon_runtime::file::parse_path(&options.network, tenon_network::onnx::import)?;
    graph.notes.iter().for_each(|note| eprintln!("note: {note}"));
    // SAFETY: default settings point at nothing.
    let settings = unsafe { Exec::read(&Growable::new()) }?;
    let device = options.device.unwrap_or_else(|| Limits::of(0, &settings).map_or(Device::Cpu, |_| Device::Cuda(0)));
    // SAFETY: no stream is lent, and each context lives as long as its queue.
    let open = |device| unsafe {
        Context::new(device, None).and_then(|context| Ok((Queue::new(&context.lend(&settings)?, device)?, context)))
    };
    let ((queue, _context), (host, _host_context)) = (open(device)?, open(Device::Cpu)?);
    let network = Network::new(graph, &queue.exec, device, options.dtype, DEFAULT_MARGIN)?;

    let values = cloud::floats(&options.cloud, options.columns, network.channels())?.upload(&queue)?;
    let indices = options.indices.as_deref().map(|path| cloud::indices(path)?.upload(&queue)).transpose()?;
    let input = match &indices {
        Some(indices) => {
            Input::sparse(&network, &queue, values.tensor().named("CLOUD"), indices.tensor().named("--indices"), 0)
        }
        None => Input::points(&network, &queue, values.tensor().named("CLOUD"), None, 0),
    }?;
    let (outputs, mut lines) = (network.run(&queue, &input, false)?, Vec::new());
    if options.layers {
        for layer in network.time_layers(&queue, &input)? {
            let (shape, time) = (format!("{:?}", layer.shape), layer.time.as_secs_f64() * 1e3);
            lines.push(format!("{:<48} {shape:<24} {time:9.3} ms", layer.name));
        }
    }
    std::fs::create_dir_all(&options.out).map_err(|error| format!("{}: {error}", options.out.display()))?;
    let mut used = std::collections::HashSet::new();
    for (output, declared) in outputs.iter().zip(&network.graph.outputs) {
        // The names are the file's, and must neither leave the folder nor meet.
        let mut name = declared.name.replace(|letter: char| !letter.is_alphanumeric(), "_");
        while name.is_empty() || !used.insert(name.clone()) {
            name.push('_');
        }
        let indices = output.indices.iter().map(|(array, _)| (array, ".indices"));
        for (array, part) in [(&output.values, "")].into_iter().chain(indices) {
            let path = options.out.join(format!("{name}{part}.npy"));
            save(&path, array, &queue, &host).map_err(|error| format!("{}: {error}", path.display()))?;
            lines.push(format!("wrote {} {:?}", path.display(), array.tensor().shape()));
        }
    }
    Ok(writeln!(std::io::stdout(), "ran on {device} in {}\n{}", network.dtype, lines.join("\n"))?)
}

fn save(path: &Path, array: &Array, queue: &Queue, host: &Queue) -> Result<()> {
    fn write<T: npyz::AutoSerialize>(path: &Path, shape: &[usize], values: impl Iterator<Item = T>) -> Result<()> {
        let (shape, file): (Vec<_>, _) = (shape.iter().map(|&size| size as u64).collect(), File::create(path)?);
        let mut writer =
            npyz::WriteOptions::new().default_dtype().shape(&shape).writer(BufWriter::new(file)).begin_nd()?;
        writer.extend(values)?;
        Ok(writer.finish()?)
    }
    let tensor = array.tensor();
    if tensor.dtype == DType::I32 {
        let mut values = vec![0i32; tensor.count()];
        queue.download(tensor, &mut values)?;
        return write(path, tensor.shape(), values.into_iter());
    }
    let mut bytes = vec![0u8; tensor.count() * tensor.dtype.size()];
    queue.download(tensor, &mut bytes)?;
    let copy = host.upload(tensor.dtype, &[tensor.count()], &bytes)?;
    let floats = Floats::new(copy.tensor());
    write(path, tensor.shape(), (0..tensor.count()).map(|at| floats.get::<f32>(at as isize)))
}

fn main() -> ExitCode {
    let mut given = pico_args::Arguments::from_env();
    if given.contains(["-h", "--help"]) {
        println!("{USAGE}");
    } else if let Err(error) = options(given).and_then(|options| run(&options)) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
