//! Reads points, features and indices.

use std::path::Path;

use npyz::{NpyFile, Order};
use tenon_core::DType;
use tenon_runtime::{Array, Queue};

use crate::Result;

/// Row-major.
pub struct Table {
    dtype: DType,
    columns: usize,
    values: Vec<f64>,
}

impl Table {
    pub fn upload(&self, queue: &Queue) -> Result<Array> {
        let bytes: Vec<u8> = match self.dtype {
            DType::I32 => self.values.iter().flat_map(|&value| (value as i32).to_ne_bytes()).collect(),
            DType::F32 => self.values.iter().flat_map(|&value| (value as f32).to_ne_bytes()).collect(),
            _ => bytemuck::cast_slice(&self.values).into(),
        };
        Ok(queue.upload(self.dtype, &[self.values.len() / self.columns, self.columns], &bytes)?)
    }
}

fn in_file(path: &Path, read: impl FnOnce(&[u8]) -> Result<Table>) -> Result<Table> {
    let table = std::fs::read(path).map_err(Into::into).and_then(|bytes| read(&bytes));
    table.map_err(|error| format!("{}: {error}", path.display()).into())
}

/// The first `wanted` columns of a .npy array, or of a .bin with `columns`.
pub fn floats(path: &Path, columns: Option<usize>, wanted: usize) -> Result<Table> {
    in_file(path, |bytes| {
        let table = match path.extension().map(|it| it.to_ascii_lowercase()) {
            Some(extension) if extension == "npy" => npy(bytes)?,
            Some(extension) if extension == "bin" => raw(bytes, columns.unwrap_or(wanted).max(1))?,
            _ => return Err("a cloud must be a .bin or a .npy file".into()),
        };
        if table.columns < wanted {
            return Err(format!("it has {} columns; the network takes {wanted}", table.columns).into());
        }
        let values = table.values.chunks(table.columns).flat_map(|row| &row[..wanted]).copied().collect();
        Ok(Table { dtype: if table.dtype == DType::F64 { DType::F64 } else { DType::F32 }, columns: wanted, values })
    })
}

pub fn indices(path: &Path) -> Result<Table> {
    in_file(path, |bytes| {
        let table = npy(bytes)?;
        match table.values.iter().find(|&&value| f64::from(value as i32) != value) {
            Some(value) => Err(format!("it holds {value}, which is no int32").into()),
            None => Ok(Table { dtype: DType::I32, ..table }),
        }
    })
}

fn raw(bytes: &[u8], columns: usize) -> Result<Table> {
    if !bytes.len().is_multiple_of(columns.saturating_mul(4)) {
        let advice = "set --columns (KITTI has 4, nuScenes 5)";
        return Err(
            format!("its {} bytes are no whole number of rows of {columns} float32; {advice}", bytes.len()).into()
        );
    }
    let values = bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word).into()).collect();
    Ok(Table { dtype: DType::F32, columns, values })
}

fn npy(bytes: &[u8]) -> Result<Table> {
    let file = NpyFile::new(bytes)?;
    let &[rows, columns @ 1..=u64::MAX] = file.shape() else {
        return Err(format!("it has shape {:?}; it must be [rows, columns]", file.shape()).into());
    };
    if rows.saturating_mul(columns) > bytes.len() as u64 {
        return Err(format!("it is cut: its {} bytes cannot hold {rows} rows of {columns}", bytes.len()).into());
    }
    let (rows, columns, order, kind) = (rows as usize, columns as usize, file.order(), file.dtype().descr());
    let (dtype, values): (_, Vec<f64>) = match kind.trim_matches(['\'', '<', '>', '=']) {
        "f8" => (DType::F64, file.into_vec()?),
        "f4" => (DType::F32, file.into_vec::<f32>()?.into_iter().map(f64::from).collect()),
        "f2" => (DType::F32, file.into_vec::<npyz::half::f16>()?.into_iter().map(f64::from).collect()),
        "i4" => (DType::I32, file.into_vec::<i32>()?.into_iter().map(f64::from).collect()),
        "i8" => (DType::I32, file.into_vec::<i64>()?.into_iter().map(|value| value as f64).collect()),
        _ => return Err(format!("its type is {kind}; it must be a float, int32 or int64").into()),
    };
    let by_rows = || (0..values.len()).map(|at| values[at % columns * rows + at / columns]).collect();
    Ok(Table { dtype, columns, values: if order == Order::Fortran { by_rows() } else { values } })
}
