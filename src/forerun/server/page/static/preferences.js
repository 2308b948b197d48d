// Keeps small values in the browser. Where it allows no storage, they last as long as the page.

function shelf(storageName) {
  const unstored = new Map();
  return {
    get(name) {
      try {
        return unstored.get(name) ?? JSON.parse(window[storageName].getItem(`forerun.${name}`));
      } catch {
        return null;
      }
    },
    set(name, value) {
      try {
        window[storageName].setItem(`forerun.${name}`, JSON.stringify(value));
        unstored.delete(name);
      } catch {
        unstored.set(name, value);
      }
    },
  };
}

export const lasting = shelf("localStorage");
export const ofThisTab = shelf("sessionStorage");
